-- Comes before each script that acts on a partition of a set. If the partition is not whole, this
-- ends the script with a string that names what is missing. No other reply is a string.
--
-- A store can lose one key and keep the next, as when a node dies while a slot moves. An absent
-- structure reads as an empty one, so the state records the size of each.
local STATE = KEYS[2]

-- The command that measures each of the keys after STATE. Only one partition has the last five.
local MEASURES = {'HLEN', 'ZCARD', 'HLEN', 'ZCARD', 'HLEN', 'HLEN', 'HLEN', 'ZCARD', 'ZCARD', 'ZCARD'}

local fence_before, recorded_sizes = unpack(redis.call('HMGET', STATE, FENCE, 'sizes'))

-- A partition of format 1 is upgraded by the first script that reaches it.
if not fence_before then
  fence_before = redis.call('HGET', STATE, 'fence')
  if not fence_before then return STATE .. ' is missing' end
  redis.call('HDEL', STATE, 'fence')
  redis.call('HSET', STATE, FENCE, fence_before)
end

-- Refuse a structure that is smaller than recorded.
local sizes = {}
for size in string.gmatch(recorded_sizes or '', '%d+') do
  local i = #sizes + 1
  sizes[i] = size
  if size ~= '0' then
    local found = redis.call(MEASURES[i], KEYS[2 + i])
    if found < tonumber(size) then
      return KEYS[2 + i] .. ' has ' .. found .. ' of its ' .. size .. ' entries'
    end
  end
end

-- Measures the structures that the script used, and any that have no recorded size.
function record_sizes()
  local has_changed = false
  for i = 1, #KEYS - 2 do
    if used[KEYS[2 + i]] or not sizes[i] then
      local size = redis.call(MEASURES[i], KEYS[2 + i])
      if size ~= tonumber(sizes[i]) then
        sizes[i] = digits(size)
        has_changed = true
      end
    end
  end
  if has_changed then redis.call('HSET', STATE, 'sizes', table.concat(sizes, ' ')) end
  return has_changed
end

if not recorded_sizes then
  call('DEL', BEAT) -- Lets the write through on a full store.
  record_sizes()
end
local now = clock()
