-- Stands before each script that acts on a partition of a set. Unless the partition is whole, it ends
-- the script with a string that names what is missing. No operation's reply is a string.
--
-- A store can lose one key and keep the next, as when a node dies while a slot moves. An absent
-- structure reads as an empty one, so the state records the size of each.
local STATE = KEYS[2]

-- The command that measures each of the keys after STATE. Only one partition has the last five.
local MEASURES = {'HLEN', 'ZCARD', 'HLEN', 'ZCARD', 'HLEN', 'HLEN', 'HLEN', 'ZCARD', 'ZCARD', 'ZCARD'}

local fence_before, recorded = unpack(redis.call('HMGET', STATE, FENCE, 'sizes'))

-- A partition of format 1 is upgraded by the first script that reaches it.
if not fence_before then
  fence_before = redis.call('HGET', STATE, 'fence')
  if not fence_before then return STATE .. ' is missing' end
  redis.call('HDEL', STATE, 'fence')
  redis.call('HSET', STATE, FENCE, fence_before)
end

local sizes = {}
for size in string.gmatch(recorded or '', '%d+') do
  local i = #sizes + 1
  sizes[i] = size
  local found = size ~= '0' and redis.call(MEASURES[i], KEYS[2 + i])
  if found and found < size + 0 then
    return KEYS[2 + i] .. ' has ' .. found .. ' of its ' .. size .. ' entries'
  end
end

function finish()
  local has_changed = false
  for i = 1, #KEYS - 2 do
    local size = (used[KEYS[2 + i]] or not sizes[i]) and redis.call(MEASURES[i], KEYS[2 + i])
    if size and size ~= tonumber(sizes[i]) then sizes[i], has_changed = digits(size), true end
  end
  if has_changed then redis.call('HSET', STATE, 'sizes', table.concat(sizes, ' ')) end
  return has_changed
end

if not recorded then
  -- Deleting first lets it through on a store that is full.
  call('DEL', BEAT)
  finish()
end
local now = clock()
