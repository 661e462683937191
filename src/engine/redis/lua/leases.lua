-- A set's leases and their reclaims' receipts. Keys name their holder and a lease does not list its
-- keys, so nothing here grows with the number of keys held.
local STATE, LEASES, RECEIPTS, RECEIPT_INDEX = KEYS[2], KEYS[3], KEYS[4], KEYS[5]
if not call('HGET', STATE, 'fence') then return false end
local now = clock()

-- An idle worker polls for as long as its lease lives, so only its latest reclaims can be retried.
local RECEIPTS_PER_LEASE = 1000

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
  if number >= RECEIPTS_PER_LEASE then forget(owned_by(RECEIPT_INDEX, id, 0, 1)) end
  call('ZADD', RECEIPT_INDEX, 0, string.format('%s:%015.0f:%s', id, number, retry_id))
end

-- The lease's whole time, or nil if it has lapsed.
local function ttl_of(lease)
  if not lease then return nil end
  local deadline, ttl = string.match(lease, '(%d+) (%d+)')
  return now < tonumber(deadline) and tonumber(ttl) or nil
end

function ops.open(id, ttl)
  call('HSET', LEASES, id, digits(now + ttl) .. ' ' .. digits(ttl))
  return tonumber(ttl)
end

function ops.ttl(id)
  return ttl_of(call('HGET', LEASES, id)) or 0
end

function ops.renew(id)
  local ttl = ops.ttl(id)
  -- Deleting first lets it through on a store that is full.
  call('DEL', BEAT)
  return ttl > 0 and ops.open(id, ttl) or 0
end

-- Writes the lapse down, so that no step of a clock can bring the lease back.
function ops.release(id)
  if call('HDEL', LEASES, id) == 0 then return 0 end
  forget(owned_by(RECEIPT_INDEX, id, 0, RECEIPTS_PER_LEASE))
  return 1
end

-- Releases the lapsed leases and lists the others.
function ops.live()
  local all, live = call('HGETALL', LEASES), {}
  for i = 1, #all, 2 do
    local ttl = ttl_of(all[i + 1])
    if ttl then push(live, all[i], ttl) else ops.release(all[i]) end
  end
  return live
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

function ops.receipts(after)
  local entries = call('ZRANGEBYLEX', RECEIPT_INDEX, '(' .. after, '+', 'LIMIT', 0, 32)
  local page = {}
  for i, receipt in ipairs(bulk('HMGET', RECEIPTS, fields_of(entries))) do
    push(page, entries[i], receipt)
  end
  return page
end

return run()
