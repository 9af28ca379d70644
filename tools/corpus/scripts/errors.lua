-- parts: errors coroutines recursion collector
local part, output = ...
local parts, lines = {}, {}
local function record(...) lines[#lines + 1] = table.concat({...}, " ") end

-- Each error is a longjmp, out of Lua code, out of C functions, and through callbacks of both.
function parts.errors()
  for n = 1, 20000 do
    local ok, why = pcall(function()
      if n % 4 == 0 then error("plain " .. n) end
      if n % 4 == 1 then string.rep() end
      if n % 4 == 2 then table.sort({3, 2, 1}, function() error({n}) end) end
      return string.gsub("a-b-c", "%a", function(letter) return select(2, pcall(error, letter:upper())) end)
    end)
    record(tostring(ok), type(why) == "table" and why[1] or (why:gsub("^.*lua:", "")))
  end
end

function parts.coroutines()
  local threads = {}
  for n = 1, 5000 do
    threads[n] = coroutine.wrap(function(total)
      while true do total = total + select(2, pcall(coroutine.yield, total * n % 1009)) end
    end)
  end
  for round = 1, 4 do
    for _, thread in ipairs(threads) do record(thread(round)) end
  end
end

function parts.recursion()
  local function through_c(n) return n == 0 and "x" or (string.gsub("x", ".", function() return through_c(n - 1) end)) end
  record(through_c(60), tostring(pcall(through_c, 1000)))
  record(load("return " .. ("("):rep(150) .. "1" .. (")"):rep(150))(), tostring(load("return " .. ("("):rep(500))))
  record(tostring(pcall(string.match, ("a"):rep(300), ("a?"):rep(300) .. "b")))
end

function parts.collector()
  for n = 1, 20000 do
    setmetatable({}, {__gc = function() if n % 100 == 0 then record(string.format("%5d %q", n, "gone")) end end})
  end
  collectgarbage()
  table.sort(lines)
end

parts[part]()
assert(io.open(output, "w")):write(table.concat(lines, "\n")):close()
