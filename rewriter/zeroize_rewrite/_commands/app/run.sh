#!/bin/sh
# Runs a command with this folder's hardened copies and a wiped heap. Written by `zeroize-rewrite app`.
# Names start with zeroize_, since setting one that is in the environment would change it for the command.

zeroize_warn() { printf 'zeroize-rewrite: %s\n' "$1" >&2; }
# As exec would find a command. `command -v` prefers the shell's own.
zeroize_find() (
    case $1 in */* | '') printf %s "$1"; return ;; esac
    set -f; IFS=:
    for folder in ${PATH-}; do
        if [ -f "${folder:-.}/$1" ] && [ -x "${folder:-.}/$1" ]; then printf %s "${folder:-.}/$1"; return; fi
    done
)
zeroize_fail() { zeroize_warn "$1"; exit 125; }

case ${1-} in
'' | -h | --help)
    printf '%s\n' "usage: $0 COMMAND...   run it with the hardened libraries" \
        "       $0 --check      exit 1 if a library has changed since it was hardened" \
        "       $0 --systemd    print the same settings for a systemd unit"
    [ -n "${1-}" ] || exit 125
    exit 0 ;;
--check | --systemd) zeroize_mode=$1 ;;
--) zeroize_mode=run; shift; [ $# -gt 0 ] || zeroize_fail "name a command after --" ;;
-*) zeroize_fail "$1 is not an option of run; see --help" ;;
*) zeroize_mode=run ;;
esac

zeroize_folder=$(command -p readlink -f -- "$0") || zeroize_fail "cannot find the folder of $0"
zeroize_folder=${zeroize_folder%/*}
# shellcheck disable=SC2016
case $zeroize_folder in
*[:\;[:cntrl:]]* | *'$ORIGIN'* | *'$LIB'* | *'$PLATFORM'* | *'${'*)
    zeroize_fail "the loader cannot take a path with a colon, a semicolon or a \$TOKEN in it; move this folder" ;;
esac
[ "$(printf %s "$zeroize_folder" | command -p wc -c)" -le @LONGEST_FOLDER@ ] ||
    zeroize_fail "the loader cannot take a path this long; move this folder to one of at most @LONGEST_FOLDER@ bytes"
for zeroize_file in @REQUIRED@; do
    [ -r "$zeroize_folder/$zeroize_file" ] ||
        zeroize_fail "$zeroize_folder/$zeroize_file cannot be read; run \`zeroize-rewrite app\` again"
done

# dash drops a variable with a name such as db.host, so env puts those back. sed quotes each for the shell.
zeroize_dropped=$(LC_ALL=C command -p sed -zn "/^[A-Za-z_][A-Za-z0-9_]*=/d; /=/!d; s/'/'\\\\''/g; s/.*/'&' /p" \
    /proc/$$/environ 2>/dev/null | command -p tr -d '\0')

if [ "$zeroize_mode" = --systemd ]; then
    zeroize_quote() { printf '%s\n' "$1" | command -p sed 's/[\\"]/\\&/g; s/%/%%/g'; }
    zeroize_first() { printf 'Environment="%s=%s"\n' "$1" "$(zeroize_quote "$2")"; }
    zeroize_default() { zeroize_first "$1" "$2"; }
    zeroize_by_name() { echo "# $1 is used only if you put this folder's run in front of the command in ExecStart."; }
    zeroize_program() { printf '# The copy of %s runs only if you put this folder'\''s run in front of it in ExecStart.\n' "$3"; }
    zeroize_copy() { :; }
    echo "# A drop-in for a unit. After moving this folder, write it again with: run --systemd"
    echo "[Service]"
    printf 'ExecStartPre=-/bin/sh "%s/run" --check\n' "$(zeroize_quote "$zeroize_folder" | command -p sed 's/\$/$$/g')"
else
    # zeroize_first NAME VALUE: puts VALUE at the front of a list, unless it is there already.
    zeroize_first() {
        eval "zeroize_old=\${$1-}"
        case :$zeroize_old: in *:"$2":*) ;; *) export "$1=$2${zeroize_old:+:$zeroize_old}" ;; esac
    }
    zeroize_default() { eval "[ -n \"\${$1+set}\" ]" || export "$1=$2"; }
    zeroize_by_name() { [ -z "$zeroize_is_current" ] || zeroize_first LD_LIBRARY_PATH "$zeroize_folder/$1"; }
    # zeroize_program STOCK COPY NAME: notes the copy if the command is that program, or a script for it.
    zeroize_program() {
        zeroize_file=$(zeroize_find "$zeroize_command")
        [ -n "$zeroize_is_current" ] && [ "$zeroize_mode" = run ] && [ -x "$zeroize_file" ] || return 0
        if [ "$zeroize_file" -ef "$1" ]; then
            zeroize_start=$zeroize_folder/$2
            return
        fi
        zeroize_line=$(LC_ALL=C command -p sed -n '1s/^#![[:blank:]]*//p;q' <"$zeroize_file" 2>/dev/null)
        read -r zeroize_first_word zeroize_rest <<EOF
$zeroize_line
EOF
        case $zeroize_first_word in */env) zeroize_first_word=$zeroize_rest zeroize_rest= ;; esac
        if [ "$(zeroize_find "$zeroize_first_word")" -ef "$1" ]; then
            zeroize_start=$zeroize_folder/$2 zeroize_interpreter=$zeroize_first_word zeroize_option=$zeroize_rest
        fi
    }
    # zeroize_copy STOCK KEPT COPY NAME: warns if the copy will not be used.
    zeroize_stale=0
    zeroize_copy() {
        zeroize_is_current=
        if ! command -p cmp -s -- "$1" "$zeroize_folder/$2"; then
            zeroize_warn "$4 has changed since it was hardened, so it is used as it is; run \`zeroize-rewrite app\` again"
        elif [ ! -r "$zeroize_folder/$3" ]; then
            zeroize_warn "the copy of $4 cannot be read, so it is used as it is; run \`zeroize-rewrite app\` again"
        else
            zeroize_is_current=yes
            return
        fi
        zeroize_stale=1
    }
fi

zeroize_start='' zeroize_interpreter='' zeroize_command=$1
@COPIES@

[ "$zeroize_mode" != --check ] || exit "$zeroize_stale"

# $PLATFORM is for the loader, which then finds an idle module for a 32-bit child.
@SETTINGS@
# shellcheck disable=SC2016
case $zeroize_folder in
*' '*) # a space would end a path in LD_PRELOAD
    zeroize_first LD_LIBRARY_PATH "$zeroize_folder/"@PLACE@
    zeroize_first LD_PRELOAD @WIPE@ ;;
*) zeroize_first LD_PRELOAD "$zeroize_folder/"@PLACE@/@WIPE@ ;;
esac

[ "$zeroize_mode" = run ] || exit 0
if [ -n "$zeroize_interpreter" ]; then
    shift
    set -- "$zeroize_interpreter" ${zeroize_option:+"$zeroize_option"} "$zeroize_file" "$@"
fi
[ -z "$zeroize_start" ] || set -- "$zeroize_folder/@STARTER@" "$zeroize_start" "$@"
case $1 in *=*) zeroize_dropped= ;; esac # env would take such a command for a variable
[ -z "$zeroize_dropped" ] || eval "exec /usr/bin/env -- $zeroize_dropped \"\$@\""
exec "$@"
