/* Runs a script with its arguments. */
#include <lauxlib.h>
#include <lualib.h>

int main(int count, char **arguments) {
    lua_State *state = luaL_newstate();
    luaL_openlibs(state);
    int failed = luaL_loadfile(state, arguments[1]);
    for (int n = 2; n < count && !failed; n++) lua_pushstring(state, arguments[n]);
    if (failed || lua_pcall(state, count - 2, 0, 0)) return fprintf(stderr, "%s\n", lua_tostring(state, -1)), 1;
    lua_close(state);
    return 0;
}
