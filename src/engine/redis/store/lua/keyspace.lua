-- A set's keys in one partition: creating them, saving a filter beside them, and clearing them.
local STATE = KEYS[2]

function ops.create(fence)
  return call('HSETNX', STATE, FENCE, fence)
end

-- Without its fence, a partition refuses every other operation.
function ops.close()
  call('HDEL', STATE, FENCE)
  return 0
end

function ops.unlink()
  return call('UNLINK', unpack(KEYS, 3))
end

function ops.chunks()
  return tonumber(call('HGET', STATE, 'chunks') or 0)
end

function ops.save_chunk(number, bits)
  if not call('HGET', STATE, FENCE) then return 0 end
  call('HSET', STATE, 'chunks', digits(math.max(ops.chunks(), number + 1)))
  call('SET', KEYS[3], bits)
  return 1
end

function ops.load_chunk()
  return call('GET', KEYS[3]) or ''
end

-- Fails where a claim would, on a store that is full or read-only.
function ops.probe()
  call('SET', BEAT, '1')
  return call('DEL', BEAT)
end

return run()
