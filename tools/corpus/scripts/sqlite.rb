# parts: collector exceptions fibers
require "sqlite3"

DB = SQLite3::Database.new(":memory:")
DB.execute("create table words (n integer, word text)")
DB.transaction { 300.times { |n| DB.execute("insert into words values (?, ?)", [n, "word #{n * 7919 % 1000}"]) } }

# Objects that only the binding's registers and frames hold must survive a collection inside a callback.
def collector
  DB.create_function("churn", 1) do |call, word|
    GC.start if word.end_with?("7")
    call.result = word.reverse * 3
  end
  DB.collation("backwards", Class.new { def compare(a, b) = (GC.start(full_mark: false); a.reverse <=> b.reverse) }.new)
  DB.execute("select churn(word) from words where n < 120 order by word collate backwards")
end

def exceptions
  DB.create_function("picky", 1) do |call, n|
    raise ArgumentError, n.to_s if n % 7 == 3
    call.result = n
  end
  (0...2000).map do |n|
    DB.get_first_value("select picky(?) + (select count(*) from words)", [n])
  rescue ArgumentError => error
    error.message
  end
end

def fibers
  readers = Array.new(200) do |n|
    database = SQLite3::Database.new(":memory:")
    database.create_function("wait", 1) { |call, value| call.result = value + Fiber.yield(value) }
    Fiber.new { database.get_first_value("select wait(?) * 1000 + wait(1)", [n]) }
  end
  Array.new(3) { |round| readers.map { |fiber| GC.start(full_mark: false); fiber.resume(round) } }
end

File.write(ARGV[1], send(ARGV[0]).inspect)
