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
-- be unfinished. The caller's filter has ruled out the first `ruled_out` keys. Each of those goes
-- straight to a conditional write, and the others are read together first. Both ways decide alike.
--
-- One letter for each key comes back: d for a duplicate, a for a row added, c for a change, and n for
-- a key that is new to this request although it had a row.
function ops.claim(next_fence, retry_id, ttl, ruled_out, count, versioned)
  ttl, ruled_out, count = tonumber(ttl), tonumber(ruled_out), tonumber(count)
  versioned = versioned == '1'
  -- Key i is ARGV[before_keys + i], and likewise for versions and entries.
  local before_keys = 8
  local before_versions = before_keys + count
  local before_entries = before_versions + (versioned and count or 0)

  local claimed_at = packed(now)
  local expiry = packed(ttl > 0 and now + ttl or NEVER)
  local plain_row = retry_id .. claimed_at .. (ttl > 0 and expiry or '')
  local row_before_version = retry_id .. claimed_at .. expiry .. NO_TIME
  local deadline = ttl > 0 and digits(now + ttl)

  -- The fence moves before any row is written, so that a script that fails halfway has moved it too.
  local function move_fence()
    if fence ~= next_fence then call('HSET', STATE, FENCE, next_fence) end
    fence = next_fence
  end

  local stored
  if count > ruled_out then
    stored = call('HMGET', ROWS, unpack(ARGV, before_keys + ruled_out + 1, before_keys + count))
  end

  local answers, rows, replaced = {}, {}, {}
  for i = 1, count do
    local key = ARGV[before_keys + i]
    local version = versioned and ARGV[before_versions + i]
    if version == NO_VERSION then version = false end

    -- Find the key's old row. A key that was ruled out and has none gets its new row here.
    local old, is_written = false, false
    if i > ruled_out then
      old = stored[i - ruled_out]
    else
      move_fence()
      local row = version and row_before_version .. version or plain_row
      is_written = call('HSETNX', ROWS, key, row) == 1
      if not is_written then old = call('HGET', ROWS, key) end
    end

    local live = old and is_live(key, old)
    if not live or (version and not has_version(old, version)) then
      move_fence()
      if old then push(replaced, key) end
      if live then
        answers[i] = 'c'
        local first_seen = sub(old, 9, 14)
        push(rows, key, retry_id .. first_seen .. expiry .. claimed_at .. version)
      else
        answers[i] = old and 'n' or 'a'
        if not is_written then
          push(rows, key, version and row_before_version .. version or plain_row)
        end
      end

      local entry = ARGV[before_entries + i]
      if entry then
        -- The turn of a key that is claimed into the queue is the store's time.
        if has_history(entry) then entry = sub(entry, 1, 20) .. claimed_at .. sub(entry, 27) end
        hold(key, entry)
      elseif deadline then
        push(deadlines, deadline, key)
      end
    elseif retry_id == NO_RETRY_ID or sub(old, 1, 8) ~= retry_id then
      answers[i] = 'd'
    else
      -- An earlier try of this request wrote the row, so repeat its answer.
      local was_change = #old >= 26 and sub(old, 21, 26) ~= NO_TIME
      answers[i] = was_change and 'c' or 'n'
    end
  end

  strip(replaced)
  bulk('HSET', ROWS, rows)
  write_entries()
  return table.concat(answers)
end

-- Keys follow, or none if the caller wants only the fence. Returns y or n for each.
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
  local live, removed = 0, {}
  local entries = bulk('HMGET', UNFINISHED, keys)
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

-- An unfinished key is not removed. It only leaves EXPIRY, and joins it again when it is finished or
-- set aside.
function ops.sweep(count)
  return remove(expired(count), true)
end

-- The number of rows, whether any have expired, the number of delayed keys that are due, and each
-- holder's number of keys.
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
  local hash = ROWS
  if form == 'unfinished' or form == 'set_aside' then hash = UNFINISHED end

  local found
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

return run_with_fences()
