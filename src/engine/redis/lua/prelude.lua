-- Stands before each of the other scripts. ARGV[1] names the operation, ARGV[2] says whether the
-- caller will WAIT for replicas, and the operation's own arguments follow. store.rs defines
-- the constants that the scripts share with the rest of the program.
local call = redis.call
local ops = {}

-- KEYS[1] never exists between scripts. A node that is handing its slot over key by key therefore
-- turns every script away before it starts, instead of failing it halfway.
local BEAT = KEYS[1]

local NEVER = 2 ^ 48 - 1

local function clock()
  local time = call('TIME')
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

local function run()
  local result = ops[ARGV[1]](unpack(ARGV, 3, math.min(#ARGV, 8)))
  -- WAIT covers only this connection's writes, so an answer that rests on others' writes needs one
  -- of its own. Deleting first lets it through on a store that is full.
  if ARGV[2] == '1' then
    call('DEL', BEAT)
    call('SET', BEAT, '1')
    call('DEL', BEAT)
  end
  return result
end
