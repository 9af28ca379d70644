"""Where the installed command starts. It lies outside the package, so that it runs before the package's imports."""

import signal


def main() -> int:
    # A Ctrl-C during the imports waits for the command's handler, which lets it through.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    from zeroize_rewrite import _cli

    return _cli.main()
