-- Claiming, reading and removing one partition's keys.
local NO_RETRY_ID, NO_TIME = '\0\0\0\0\0\0\0\0', '\0\0\0\0\0\0'

-- Drops all that is kept about keys beside their rows.
local function strip(keys)
  bulk('ZREM', EXPIRY, keys)
  for i, entry in ipairs(bulk('HMGET', UNFINISHED, keys)) do
    if entry then let_go(keys[i], entry) end
  end
end

-- `count` keys follow, then a version for each if `versioned`, then an entry for each if they are to
-- be unfinished. The filter said "no" to the first `unseen`, which go straight to a conditional
-- write. One letter for each key comes back: d for a duplicate, a for a row added, c for a change,
-- and n for new to this request though a row was there.
function ops.claim(next_fence, retry_id, ttl, unseen, count, versioned)
  ttl, unseen, count = tonumber(ttl), tonumber(unseen), tonumber(count)
  versioned = versioned == '1'
  local first_entry = 8 + (versioned and 2 * count or count)
  local claimed_at, expiry = packed(now), packed(ttl > 0 and now + ttl or NEVER)
  local plain_row = retry_id .. claimed_at .. (ttl > 0 and expiry or '')
  local row_start = retry_id .. claimed_at .. expiry .. NO_TIME
  local deadline = ttl > 0 and digits(now + ttl)

  -- Before any row, so that a script that fails halfway has moved it too.
  local function move_fence()
    if fence ~= next_fence then call('HSET', STATE, FENCE, next_fence) end
    fence = next_fence
  end

  local stored = count > unseen and call('HMGET', ROWS, unpack(ARGV, 9 + unseen, 8 + count))
  local answers, rows, replaced = {}, {}, {}
  for i = 1, count do
    local key, version, old = ARGV[8 + i], versioned and ARGV[8 + count + i], nil
    if version == NO_VERSION then version = false end
    if i > unseen then
      old = stored[i - unseen]
    else
      move_fence()
      local row = version and row_start .. version or plain_row
      old = call('HSETNX', ROWS, key, row) == 0 and call('HGET', ROWS, key)
    end
    local live = old and is_live(key, old)
    if not live or (version and not has_version(old, version)) then
      move_fence()
      answers[i] = live and 'c' or old and 'n' or 'a'
      if old then push(replaced, key) end
      if live then
        push(rows, key, retry_id .. sub(old, 9, 14) .. expiry .. claimed_at .. version)
      elseif old or i > unseen then
        push(rows, key, version and row_start .. version or plain_row)
      end
      local entry = ARGV[first_entry + i]
      if entry then
        hold(key, has_history(entry) and sub(entry, 1, 20) .. claimed_at .. sub(entry, 27) or entry)
      elseif deadline then
        push(deadlines, deadline, key)
      end
    elseif retry_id == NO_RETRY_ID or sub(old, 1, 8) ~= retry_id then
      answers[i] = 'd'
    else
      answers[i] = #old >= 26 and sub(old, 21, 26) ~= NO_TIME and 'c' or 'n'
    end
  end
  strip(replaced)
  bulk('HSET', ROWS, rows)
  write_entries()
  return table.concat(answers)
end

function ops.check()
  if #ARGV == 2 then return '' end
  local answers = call('HMGET', ROWS, unpack(ARGV, 3))
  for i = 1, #answers do answers[i] = is_live(ARGV[2 + i], answers[i]) and 'y' or 'n' end
  return table.concat(answers)
end

function ops.lookup()
  return {now, describe(arguments(3, 1))}
end

-- Returns how many of the keys were live, and those that had a row.
local function remove(keys, only_expired)
  local live, removed, entries = 0, {}, bulk('HMGET', UNFINISHED, keys)
  for i, row in ipairs(bulk('HMGET', ROWS, keys)) do
    local was_live = is_live(keys[i], row, entries[i])
    if row and not (was_live and only_expired) then
      push(removed, keys[i])
      if entries[i] then let_go(keys[i], entries[i]) end
      if was_live then live = live + 1 end
    end
  end
  bulk('HDEL', ROWS, removed)
  bulk('ZREM', EXPIRY, keys)
  write_entries()
  return {live, removed}
end

function ops.remove()
  return remove(arguments(3, 1))
end

local function expired(count)
  return call('ZRANGEBYSCORE', EXPIRY, 0, digits(now), 'LIMIT', 0, count)
end

-- An unfinished key only leaves the list of deadlines, until it is finished or set aside.
function ops.sweep(count)
  return remove(expired(count), true)
end

function ops.status()
  local first, last = due_range()
  local due = first and call('ZLEXCOUNT', HELD, first, last) or 0
  return {call('HLEN', ROWS), #expired(1), due, call('HGETALL', HOLDERS)}
end

local function is_in_state(key, entry, state)
  if sub(entry, 1, 16) ~= SET_ASIDE then return state == 'unfinished' end
  return state == 'set_aside' and is_live(key, call('HGET', ROWS, key), entry)
end

-- The next cursor, the size of the scanned hash, and some keys: `all` that have a row, the `live`
-- ones, the live ones `described`, or those that are `unfinished` or `set_aside`. `range` is a glob
-- pattern for HSCAN, or the upper bound where the store keeps fields in order.
function ops.page(form, ordered, cursor, range, count)
  local hash, found = (form == 'unfinished' or form == 'set_aside') and UNFINISHED or ROWS, nil
  if ordered == '1' then
    found = call('HRANGEBYLEX', hash, cursor, range, 'LIMIT', 0, count)
    cursor = #found > 0 and '(' .. found[#found - 1] or '0'
  else
    cursor, found = unpack(call('HSCAN', hash, cursor, 'MATCH', range, 'COUNT', count))
  end
  local list = {}
  for i = 1, #found, 2 do
    local key, value = found[i], found[i + 1]
    if hash == UNFINISHED then
      if is_in_state(key, value, form) then push(list, key) end
    elseif form == 'described' and is_live(key, value) then
      push(list, {key, value, call('HGET', UNFINISHED, key) or ''})
    elseif form == 'all' or (form == 'live' and is_live(key, value)) then
      push(list, key)
    end
  end
  return {cursor, call('HLEN', hash), list}
end

-- (key, row, entry) triples from a backup follow.
function ops.restore()
  local rows = {}
  for i = 3, #ARGV, 3 do
    local key, row, entry = ARGV[i], ARGV[i + 1], ARGV[i + 2]
    if is_live(key, row, entry) then
      push(rows, key, row)
      let_expire(key, row, entry)
      if entry ~= '' then hold(key, entry) end
    end
  end
  bulk('HSET', ROWS, rows)
  write_entries()
  return 0
end

return reply()
