-- Stands before each script that acts on a partition of a set, and ends it unless the partition is
-- whole: with nil if the set is gone, and with a string that names the key if a structure has shrunk.
-- No operation's reply is either.
--
-- A store can lose one key and keep the next, as when a node dies while a slot moves. An absent
-- structure reads as an empty one, so the state records the size of each.
local STATE = KEYS[2]

-- The command that measures each of the keys after STATE. Only one partition has the last five.
local MEASURES = {'HLEN', 'ZCARD', 'HLEN', 'ZCARD', 'HLEN', 'HLEN', 'HLEN', 'ZCARD', 'ZCARD', 'ZCARD'}

local fence_before, recorded = unpack(call('HMGET', STATE, FENCE, 'sizes'))
local sizes = {}
for size in string.gmatch(recorded or '', '%d+') do sizes[#sizes + 1] = size + 0 end

local function measure(i)
  return redis.call(MEASURES[i], KEYS[2 + i])
end

-- Returns whether any size has changed.
local function record_sizes()
  local has_changed = false
  for i = 1, #KEYS - 2 do
    local old = sizes[i] or 0
    sizes[i] = used[KEYS[2 + i]] and measure(i) or old
    has_changed = has_changed or sizes[i] ~= old
  end
  if has_changed then
    -- Deleting first lets it through on a store that is full.
    call('DEL', BEAT)
    call('HSET', STATE, 'sizes', table.concat(sizes, ' '))
  end
  return has_changed
end

-- A partition of format 1 is upgraded by the first script that reaches it.
if not fence_before then
  fence_before = call('HGET', STATE, 'fence')
  if not fence_before then return false end
  for _, key in ipairs(KEYS) do used[key] = true end
  record_sizes()
  call('DEL', BEAT)
  call('HSET', STATE, FENCE, fence_before)
  call('HDEL', STATE, 'fence')
end

-- A structure may be larger than recorded, after a script that failed halfway.
for i, size in ipairs(sizes) do
  if size > 0 and measure(i) < size then
    return KEYS[2 + i] .. ' has ' .. measure(i) .. ' of its ' .. size .. ' entries'
  end
end

local now = clock()
