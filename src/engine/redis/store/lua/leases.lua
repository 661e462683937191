-- A set's leases and their reclaims' receipts. Keys name their holder and a lease does not list its
-- keys, so nothing here grows with the number of keys held.
local LEASES, RECEIPTS, RECEIPT_INDEX, DEADLINES, ENDED = unpack(KEYS, 8)

-- A lease's score among the ended ones is its ending. A lapse is UNJUDGED until its keys have been
-- counted.
local NOT_ENDED, UNJUDGED, RELEASED = -1, 0, 1

local function receipts_of(id, count)
  return call('ZRANGEBYLEX', RECEIPT_INDEX, '[' .. id .. ':', '(' .. id .. ';', 'LIMIT', 0, count)
end

-- The index holds LEASE:NUMBER:RETRY_ID, oldest first, for the receipt under LEASE:RETRY_ID.
local function fields_of(entries)
  local fields = {}
  for i, entry in ipairs(entries) do fields[i] = string.gsub(entry, ':%d+:', ':') end
  return fields
end

local function forget(entries)
  bulk('HDEL', RECEIPTS, fields_of(entries))
  bulk('ZREM', RECEIPT_INDEX, entries)
end

local function index_receipt(id, retry_id)
  local last = call('ZREVRANGEBYLEX', RECEIPT_INDEX, '(' .. id .. ';', '[' .. id .. ':', 'LIMIT', 0, 1)
  local number = last[1] and string.match(last[1], ':(%d+):') + 1 or 0
  if number >= RECEIPTS_PER_LEASE then forget(receipts_of(id, 1)) end
  call('ZADD', RECEIPT_INDEX, 0, string.format('%s:%015.0f:%s', id, number, retry_id))
end

-- The full ttl in a value of LEASES, which is DEADLINE TTL. Zero if the lease is absent or has lapsed.
local function ttl_of(lease)
  if not lease then return 0 end
  local deadline, ttl = string.match(lease, '(%d+) (%d+)')
  if now >= tonumber(deadline) then return 0 end
  return tonumber(ttl)
end

-- A time that no deadline comes before. Reads of DEADLINES start there, because Kvrocks would
-- otherwise walk past all deadlines that were ever deleted.
local function first_deadline()
  return tonumber(call('HGET', STATE, 'first-deadline') or NEVER)
end

-- Returns the ttl, or zero if `max_leases` are open. There is a limit because a server reads all of
-- a set's leases at once.
function ops.open(id, ttl, max_leases)
  if max_leases and call('HLEN', LEASES) >= tonumber(max_leases) then return 0 end
  local deadline = now + ttl
  if deadline < first_deadline() then call('HSET', STATE, 'first-deadline', digits(deadline)) end
  call('HSET', LEASES, id, digits(deadline) .. ' ' .. digits(ttl))
  call('ZADD', DEADLINES, digits(deadline), id)
  return tonumber(ttl)
end

function ops.ttl(id)
  return ttl_of(call('HGET', LEASES, id))
end

function ops.ttls()
  local ttls = bulk('HMGET', LEASES, arguments(3, 1))
  for i, lease in ipairs(ttls) do ttls[i] = ttl_of(lease) end
  return ttls
end

function ops.renew(id)
  local ttl = ops.ttl(id)
  call('DEL', BEAT) -- Lets the writes through on a full store.
  if ttl == 0 then return 0 end
  return ops.open(id, ttl)
end

-- Writes the end down, so that no step of a clock can bring the lease back. Returns the number of
-- things deleted, which is zero if the lease had ended before.
function ops.finish(id, ending)
  local released = tonumber(ending or UNJUDGED) == RELEASED and ops.ttl(id) > 0
  call('ZREM', DEADLINES, id)
  if call('HDEL', LEASES, id) == 0 then return 0 end
  call('ZADD', ENDED, released and RELEASED or UNJUDGED, id)
  local receipts = receipts_of(id, RECEIPTS_PER_LEASE)
  forget(receipts)
  return 1 + #receipts
end

-- Ends up to `count` lapsed leases. It stops early once it has deleted many receipts.
local function finish_lapsed(count)
  local from = digits(first_deadline())
  local deleted = 0
  for _, id in ipairs(call('ZRANGEBYSCORE', DEADLINES, from, digits(now), 'LIMIT', 0, count)) do
    deleted = deleted + ops.finish(id)
    if deleted > RECEIPTS_PER_LEASE then break end
  end
  local first = call('ZRANGEBYSCORE', DEADLINES, from, '+inf', 'WITHSCORES', 'LIMIT', 0, 1)[2]
  call('HDEL', STATE, 'first-deadline')
  if first then call('HSET', STATE, 'first-deadline', digits(tonumber(first))) end
end

-- Ends some of the leases that have lapsed, and lists some that have ended.
function ops.ended(count)
  if first_deadline() <= now then finish_lapsed(count) end
  return call('ZRANGE', ENDED, 0, count - 1)
end

-- (lease, ending) pairs follow. The first to judge a lease decides; returns what was decided, or
-- NOT_ENDED for one that has been emptied meanwhile or that a failover has revived.
function ops.judge()
  local endings = {}
  for i, id in ipairs(arguments(3, 2)) do
    endings[i] = tonumber(call('ZSCORE', ENDED, id) or NOT_ENDED)
    if endings[i] == UNJUDGED then
      endings[i] = tonumber(ARGV[2 + 2 * i])
      call('ZADD', ENDED, endings[i], id)
    end
  end
  return endings
end

-- The leases that follow have no keys left.
function ops.emptied()
  bulk('ZREM', ENDED, arguments(3, 1))
  return 0
end

-- Puts the leases that follow among the ended ones, unless they are live.
function ops.adopt()
  for _, id in ipairs(arguments(3, 1)) do
    if ops.ttl(id) == 0 and ops.finish(id) == 0 and not call('ZSCORE', ENDED, id) then
      call('ZADD', ENDED, RELEASED, id)
    end
  end
  return 0
end

-- Each lease that has not ended, with its full ttl, or zero if it has lapsed.
function ops.list()
  local all = call('HGETALL', LEASES)
  for i = 2, #all, 2 do all[i] = ttl_of(all[i]) end
  return all
end

-- Replaces a receipt if it still is `expected`. Returns whether the lease is live, and the receipt.
function ops.swap_receipt(id, retry_id, expected, replacement)
  if ops.ttl(id) == 0 then return {0, ''} end
  local field = id .. ':' .. retry_id
  local receipt = call('HGET', RECEIPTS, field) or ''
  if receipt ~= expected or receipt == replacement then return {1, receipt} end
  if call('HSET', RECEIPTS, field, replacement) == 1 then index_receipt(id, retry_id) end
  return {1, replacement}
end

-- A page of (index entry, receipt) pairs, from the entry after `after`.
function ops.receipts(after)
  local entries = call('ZRANGEBYLEX', RECEIPT_INDEX, '(' .. after, '+', 'LIMIT', 0, 32)
  local page = {}
  for i, receipt in ipairs(bulk('HMGET', RECEIPTS, fields_of(entries))) do
    push(page, entries[i], receipt)
  end
  return page
end

return run()
