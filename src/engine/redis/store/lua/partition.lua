-- Comes before keys.lua and work.lua, which act on one partition's keys. Every reply is the fence
-- before, the fence after and the operation's result.
--
-- codec.rs describes rows and entries. These are the positions of their bytes, counted from 1:
--
--   row      1-8 retry id, 9-14 first seen, 15-20 expiry, 21-26 time of change, 27- version
--   entry    1-16 holder, 17-20 attempts; then with a history: 21-26 turn, 27 lapses,
--            28-43 last lease, 44-45 length of the reason, 46- reason
--   member   of the index HELD: 1-16 holder, 17 a colon, 18-23 turn if the holder has turns, the key
local ROWS, EXPIRY, UNFINISHED, HELD, HOLDERS = unpack(KEYS, 3, 7)
-- The holders that are not leases. A queue's holder is QUEUE and then its number of lapses.
local SET_ASIDE, DELAYED, QUEUE = '0000000000000000', '0000000000000100', '000000000000020'
local NO_VERSION, ANY_VERSION = '\255', '\254'
local sub, find, byte = string.sub, string.find, string.byte
local fence = fence_before

-- A time as six bytes.
local function packed(time)
  return struct.pack('>I6', time)
end

-- The expiry that is written in a row, or false.
local function expiry_of(row)
  if #row <= 14 then return false end
  local time = struct.unpack('>I6', row, 15)
  if time == NEVER then return false end
  return time
end

local function has_version(row, version)
  if #row < 26 then return version == NO_VERSION end
  return #row == 26 + #version and find(row, version, 27, true) ~= nil
end

local function has_history(entry)
  return byte(entry, 17) > 127
end

-- When a key expires as things stand, or false; the same as `Row::expiry`. An unfinished key does not
-- expire, and a key that is set aside gets its whole time again from that moment.
local function expiry_with(row, entry)
  local time = expiry_of(row)
  if not time or not entry or entry == '' then return time end
  if sub(entry, 1, 16) ~= SET_ASIDE then return false end
  local set_aside_at = has_history(entry) and struct.unpack('>I6', entry, 21) or 0
  local first_seen = struct.unpack('>I6', row, 9)
  local changed_at = #row >= 26 and struct.unpack('>I6', row, 21) or 0
  return time + math.max(0, set_aside_at - math.max(changed_at, first_seen))
end

-- Whether a key has a row that has not expired. If `entry` is nil, it is read when it is needed.
local function is_live(key, row, entry)
  if not row then return false end
  -- No expiry but NEVER starts with that byte.
  if #row == 14 or byte(row, 15) == 255 or now < expiry_of(row) then return true end
  if entry == nil then entry = call('HGET', UNFINISHED, key) end
  return now < (expiry_with(row, entry) or NEVER)
end

local function has_turns(holder)
  return holder == DELAYED or sub(holder, 1, 15) == QUEUE
end

-- Changes to entries are gathered in these tables. write_entries then writes them, with one command
-- for each structure.
local added_entries, removed_entries = {}, {}
local added_members, removed_members = {}, {}
local deadlines = {}
local count_changes = {}
-- For each holder with turns whose keys have changed, the earliest turn among those keys.
local first_turns = {}

-- Adds `change` to the count of the entry's holder, and returns the entry's member of the index.
local function account(key, entry, change)
  local holder = sub(entry, 1, 16)
  count_changes[holder] = (count_changes[holder] or 0) + change
  if has_turns(holder) then
    first_turns[holder] = math.min(first_turns[holder] or NEVER, (struct.unpack('>I6', entry, 21)))
    return holder .. ':' .. sub(entry, 21, 26) .. key
  end
  -- A lease's isolated keys are counted a second time, under LEASE!.
  if holder ~= SET_ASIDE and has_history(entry) and byte(entry, 27) == MAX_LAPSES then
    count_changes[holder .. '!'] = (count_changes[holder .. '!'] or 0) + change
  end
  return holder .. ':' .. key
end

local function hold(key, entry)
  push(added_entries, key, entry)
  push(added_members, '0', account(key, entry, 1))
end

local function let_go(key, entry)
  push(removed_entries, key)
  push(removed_members, account(key, entry, -1))
end

local function let_expire(key, row, entry)
  local time = expiry_with(row, entry)
  if time then push(deadlines, digits(time), key) end
end

-- Kvrocks walks past deleted members until it has compacted them. So each holder with turns has a
-- head, which is its earliest turn, and reads of the index start there.
local function head_of(holder)
  return tonumber(call('HGET', STATE, 'head:' .. holder) or NEVER)
end

local function members_of(holder, from, offset, count)
  local first, last = '[' .. holder .. ':' .. from, '(' .. holder .. ';'
  return call('ZRANGEBYLEX', HELD, first, last, 'LIMIT', offset, count)
end

-- Updates a holder's head, given the earliest turn among its keys that have changed.
local function move_head(holder, first_turn)
  if not call('HGET', HOLDERS, holder) then
    call('HDEL', STATE, 'head:' .. holder)
    return
  end
  local head = head_of(holder)
  if first_turn > head then return end
  local first = members_of(holder, packed(first_turn), 0, 1)[1]
  if first then call('HSET', STATE, 'head:' .. holder, digits(struct.unpack('>I6', first, 18))) end
end

local function write_entries()
  bulk('HDEL', UNFINISHED, removed_entries)
  bulk('ZREM', HELD, removed_members)
  bulk('HSET', UNFINISHED, added_entries)
  bulk('ZADD', HELD, added_members)
  bulk('ZADD', EXPIRY, deadlines)
  for holder, change in pairs(count_changes) do
    local count = call('HINCRBY', HOLDERS, holder, digits(change))
    if count == 0 then call('HDEL', HOLDERS, holder) end
  end
  for holder, first_turn in pairs(first_turns) do move_head(holder, first_turn) end
end

-- (key, row, entry) for each key. The row of an absent or expired key is empty.
local function describe(keys)
  local entries, list = bulk('HMGET', UNFINISHED, keys), {}
  for i, row in ipairs(bulk('HMGET', ROWS, keys)) do
    list[i] = {keys[i], is_live(keys[i], row, entries[i]) and row or '', entries[i] or ''}
  end
  return list
end

-- The bounds of the delayed keys whose turn has come, if there are any.
local function due_range()
  local head = head_of(DELAYED)
  if head > now then return nil end
  return '[' .. DELAYED .. ':' .. packed(head), '(' .. DELAYED .. ':' .. packed(now + 1)
end

local function run_with_fences()
  local result = run()
  return {fence_before, fence, result}
end
