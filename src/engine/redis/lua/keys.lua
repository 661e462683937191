-- One partition of a set's keys; codec.rs describes rows and entries. Every reply is the fence
-- before, the fence after and the operation's result, or nil if the set is gone.
local STATE, ROWS, EXPIRY = KEYS[2], KEYS[3], KEYS[4]
local UNFINISHED, HELD, HOLDERS = KEYS[5], KEYS[6], KEYS[7]
local NO_RETRY_ID, SET_ASIDE = '\0\0\0\0\0\0\0\0', '0000000000000000'
local sub = string.sub

local fence_before = call('HGET', STATE, 'fence')
if not fence_before then return false end
local fence, now = fence_before, clock()

local function arguments(first, step)
  local list = {}
  for i = first, #ARGV, step do list[#list + 1] = ARGV[i] end
  return list
end

local function expiry_of(row)
  return #row > 14 and struct.unpack('>I6', row, 15)
end

local function is_live(row)
  return row and (#row == 14 or now < expiry_of(row))
end

-- Changes to entries are gathered here, and written with one command for each structure.
local entered, indexed, left, unindexed, counts = {}, {}, {}, {}, {}

local function hold(key, entry)
  local holder = sub(entry, 1, 16)
  push(entered, key, entry)
  push(indexed, '0', holder .. ':' .. key)
  counts[holder] = (counts[holder] or 0) + 1
end

local function let_go(key, entry)
  local holder = sub(entry, 1, 16)
  push(left, key)
  push(unindexed, holder .. ':' .. key)
  counts[holder] = (counts[holder] or 0) - 1
end

local function write_entries()
  bulk('HDEL', UNFINISHED, left)
  bulk('ZREM', HELD, unindexed)
  bulk('HSET', UNFINISHED, entered)
  bulk('ZADD', HELD, indexed)
  for holder, change in pairs(counts) do
    if call('HINCRBY', HOLDERS, holder, digits(change)) == 0 then call('HDEL', HOLDERS, holder) end
  end
end

-- Drops all that is kept about keys beside their rows.
local function strip(keys)
  bulk('ZREM', EXPIRY, keys)
  for i, entry in ipairs(bulk('HMGET', UNFINISHED, keys)) do
    if entry then let_go(keys[i], entry) end
  end
end

-- (key, row, entry) for each key. The row of an absent or expired key is empty.
local function describe(keys)
  local entries, list = bulk('HMGET', UNFINISHED, keys), {}
  for i, row in ipairs(bulk('HMGET', ROWS, keys)) do
    list[i] = {keys[i], is_live(row) and row or '', entries[i] or ''}
  end
  return list
end

-- `count` keys follow, then under a lease an entry for each. The filter said "no" to the first
-- `unseen`, which go straight to a conditional write. One letter for each key comes back:
-- d for a duplicate, a for a row added, n for new to this request though a row was there.
function ops.claim(next_fence, retry_id, ttl, unseen, count)
  ttl, unseen, count = tonumber(ttl), tonumber(unseen), tonumber(count)
  local row = retry_id .. struct.pack('>I6', now)
  local deadline = ttl > 0 and digits(now + ttl)
  if deadline then row = row .. struct.pack('>I6', now + ttl) end

  local function move_fence()
    if fence ~= next_fence then call('HSET', STATE, 'fence', next_fence) end
    fence = next_fence
  end

  local stored = count > unseen and call('HMGET', ROWS, unpack(ARGV, 8 + unseen, 7 + count))
  local answers, rows, deadlines, expired = {}, {}, {}, {}
  for i = 1, count do
    local key, old = ARGV[7 + i], nil
    if i > unseen then
      old = stored[i - unseen]
    else
      move_fence()
      old = call('HSETNX', ROWS, key, row) == 0 and call('HGET', ROWS, key)
    end
    if is_live(old) then
      answers[i] = retry_id ~= NO_RETRY_ID and sub(old, 1, 8) == retry_id and 'n' or 'd'
    else
      move_fence()
      answers[i] = old and 'n' or 'a'
      if old then push(expired, key) end
      if old or i > unseen then push(rows, key, row) end
      if deadline then push(deadlines, deadline, key) end
      local entry = ARGV[7 + count + i]
      if entry then hold(key, entry) end
    end
  end
  strip(expired)
  bulk('HSET', ROWS, rows)
  bulk('ZADD', EXPIRY, deadlines)
  write_entries()
  return table.concat(answers)
end

function ops.check()
  if #ARGV == 2 then return '' end
  local answers = call('HMGET', ROWS, unpack(ARGV, 3))
  for i = 1, #answers do answers[i] = is_live(answers[i]) and 'y' or 'n' end
  return table.concat(answers)
end

function ops.lookup()
  return describe(arguments(3, 1))
end

-- Returns how many of the keys were live, and those that had a row.
local function remove(keys)
  local live, removed = 0, {}
  for i, row in ipairs(bulk('HMGET', ROWS, keys)) do
    if row then push(removed, keys[i]) end
    if is_live(row) then live = live + 1 end
  end
  bulk('HDEL', ROWS, removed)
  strip(removed)
  write_entries()
  return {live, removed}
end

function ops.remove()
  return remove(arguments(3, 1))
end

local function due(count)
  return call('ZRANGEBYSCORE', EXPIRY, 0, digits(now), 'LIMIT', 0, count)
end

function ops.sweep(count)
  return remove(due(count))
end

function ops.status()
  return {call('HLEN', ROWS), #due(1), call('HGETALL', HOLDERS)}
end

function ops.ack()
  local acked = 0
  for _, found in ipairs(describe(arguments(3, 1))) do
    if found[2] ~= '' and found[3] ~= '' then
      let_go(found[1], found[3])
      acked = acked + 1
    end
  end
  write_entries()
  return acked
end

-- Stops early once the entries pass `bytes`.
function ops.held(holder, offset, count, bytes)
  local keys = {}
  for i, member in ipairs(owned_by(HELD, holder, offset, count)) do
    keys[i] = sub(member, 18)
    bytes = bytes - #member - call('HSTRLEN', UNFINISHED, keys[i])
    if bytes <= 0 then break end
  end
  return describe(keys)
end

-- (key, lapsed holder) pairs follow. Takes each key that this holder still has, and describes all
-- the keys, with an empty row for those that the retry id does not own. Repeating it takes no more.
function ops.take(lease, retry_id, max_attempts)
  local list, rows = describe(arguments(6, 2)), {}
  for i, found in ipairs(list) do
    local key, row, entry = found[1], found[2], found[3]
    if sub(entry, 1, 16) == ARGV[5 + 2 * i] then
      let_go(key, entry)
      local attempts = struct.unpack('>I4', entry, 17)
      if row ~= '' and attempts >= tonumber(max_attempts) then
        hold(key, SET_ASIDE .. sub(entry, 17))
      elseif row ~= '' then
        found[2] = retry_id .. sub(row, 9)
        found[3] = lease .. struct.pack('>I4', attempts + 1) .. sub(entry, 21)
        push(rows, key, found[2])
        hold(key, found[3])
      end
    end
    if sub(found[2], 1, 8) ~= retry_id then list[i] = {'', '', ''} end
  end
  bulk('HSET', ROWS, rows)
  write_entries()
  return list
end

-- The next cursor, the number of rows, and some keys: `all` that have a row, the `live` ones, or
-- the live ones `described`. `range` is a glob pattern for HSCAN, or the upper bound where the store
-- keeps fields in order.
function ops.page(form, ordered, cursor, range, count)
  local found
  if ordered == '1' then
    found = call('HRANGEBYLEX', ROWS, cursor, range, 'LIMIT', 0, count)
    cursor = #found > 0 and '(' .. found[#found - 1] or '0'
  else
    cursor, found = unpack(call('HSCAN', ROWS, cursor, 'MATCH', range, 'COUNT', count))
  end
  local list = {}
  for i = 1, #found, 2 do
    local key, row = found[i], found[i + 1]
    if form == 'described' and is_live(row) then
      push(list, {key, row, call('HGET', UNFINISHED, key) or ''})
    elseif form == 'all' or (form == 'live' and is_live(row)) then
      push(list, key)
    end
  end
  return {cursor, call('HLEN', ROWS), list}
end

-- (key, row, entry) triples from a backup follow.
function ops.restore()
  local rows, deadlines = {}, {}
  for i = 3, #ARGV, 3 do
    local key, row, entry = ARGV[i], ARGV[i + 1], ARGV[i + 2]
    if is_live(row) then
      push(rows, key, row)
      if expiry_of(row) then push(deadlines, digits(expiry_of(row)), key) end
      if entry ~= '' then hold(key, entry) end
    end
  end
  bulk('HSET', ROWS, rows)
  bulk('ZADD', EXPIRY, deadlines)
  write_entries()
  return 0
end

local result = run()
return {fence_before, fence, result}
