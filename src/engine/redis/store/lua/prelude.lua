-- Stands before each of the other scripts. ARGV[1] names the operation, ARGV[2] says whether the
-- caller will WAIT for replicas, and the operation's own arguments follow. store.rs defines
-- the constants that the scripts share with the rest of the program.
local ops = {}

-- The keys that the script has read or written.
local used = {}

-- A script may set this. It runs last, even if a command fails, and returns whether it wrote.
local finish = nil

local function call(command, key, ...)
  used[key] = true
  local reply = redis.pcall(command, key, ...)
  if type(reply) ~= 'table' or not reply.err then return reply end
  -- Nothing undoes the earlier writes. Repeating the command raises the store's own error.
  if finish then finish() end
  return redis.call(command, key, ...)
end

-- KEYS[1] never exists between scripts. A node that is handing its slot over key by key therefore
-- turns every script away before it starts, instead of failing it halfway.
local BEAT = KEYS[1]

local NEVER = 2 ^ 48 - 1

-- The field of a partition's state that holds its fence. Format 1 called it `fence`, so the scripts
-- of that format take the set for gone, and change nothing.
local FENCE = 'fence:2'

local function clock()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function digits(number)
  return string.format('%.0f', number)
end

-- One command for a whole list. Callers keep lists well under Lua's limit of 8,000 values.
local function bulk(command, key, list)
  if #list == 0 then return {} end
  return call(command, key, unpack(list))
end

local function push(list, first, second)
  list[#list + 1] = first
  list[#list + 1] = second
end

local function arguments(first, step)
  local list = {}
  for i = first, #ARGV, step do list[#list + 1] = ARGV[i] end
  return list
end

-- WAIT covers only this connection's writes, so an answer that rests on others' writes needs one of
-- its own. Deleting first lets it through on a store that is full.
function ops.beat()
  call('DEL', BEAT)
  call('SET', BEAT, '1')
  return call('DEL', BEAT)
end

local function run()
  local result = ops[ARGV[1]](unpack(ARGV, 3, math.min(#ARGV, 8)))
  local has_written = finish and finish()
  if ARGV[2] == '1' and not has_written then ops.beat() end
  return result
end
