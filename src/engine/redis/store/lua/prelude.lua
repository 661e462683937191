-- The start of every script. ARGV[1] names the operation, ARGV[2] says whether the caller will WAIT
-- for replicas, and the operation's own arguments follow. scripts.rs joins the files, and defines the
-- constants that they share with the rest of the program.
local ops = {}

-- The keys that the script has read or written.
local used = {}

-- state.lua sets this function. It runs last, even if a command fails, and returns whether it wrote.
local record_sizes = nil

local function call(command, key, ...)
  used[key] = true
  local reply = redis.pcall(command, key, ...)
  if type(reply) ~= 'table' or not reply.err then return reply end
  -- The earlier writes are not undone, so record their sizes. Then repeat the command, to raise the
  -- store's own error.
  if record_sizes then record_sizes() end
  return redis.call(command, key, ...)
end

-- KEYS[1] never exists between scripts. A node that is handing its slot over key by key therefore
-- turns every script away before it starts, instead of failing it halfway.
--
-- A full store refuses a script's writes only until the script has made one, and always allows a
-- deletion. A script that must work on a full store therefore deletes this key first.
local BEAT = KEYS[1]

-- The largest time that fits in six bytes.
local NEVER = 2 ^ 48 - 1

-- The field of a partition's state that holds its fence. Format 1 called it `fence`, so the scripts
-- of that format take the set for gone, and change nothing.
local FENCE = 'fence:2'

-- The store's time in milliseconds.
local function clock()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- A whole number as text, never with an exponent.
local function digits(number)
  return string.format('%.0f', number)
end

-- One command for a whole list. Callers keep lists well under Lua's limit of 8,000 values.
local function bulk(command, key, list)
  if #list == 0 then return {} end
  return call(command, key, unpack(list))
end

-- Appends one or two values.
local function push(list, first, second)
  list[#list + 1] = first
  list[#list + 1] = second
end

-- Every `step`th argument, from ARGV[first] on.
local function arguments(first, step)
  local list = {}
  for i = first, #ARGV, step do list[#list + 1] = ARGV[i] end
  return list
end

-- WAIT covers only this connection's writes, so an answer that rests on others' writes needs one of
-- its own. The first deletion lets it through on a full store.
function ops.beat()
  call('DEL', BEAT)
  call('SET', BEAT, '1')
  return call('DEL', BEAT)
end

-- An operation gets up to six arguments as parameters, and reads any others from ARGV.
local function run()
  local result = ops[ARGV[1]](unpack(ARGV, 3, math.min(#ARGV, 8)))
  local has_written = record_sizes and record_sizes()
  if ARGV[2] == '1' and not has_written then ops.beat() end
  return result
end
