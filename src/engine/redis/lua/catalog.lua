-- The store's own settings, its sets, and the deleted sets that are still to be cleared.
local META, SETS, TRASH = KEYS[2], KEYS[3], KEYS[4]

function ops.read(known_revision)
  local meta = call('HGETALL', META)
  if call('HGET', META, 'revision') == known_revision then return {meta, {}, {}} end
  return {meta, call('HGETALL', SETS), call('HGETALL', TRASH)}
end

-- Applies (hash, field, value) triples unless another change came first. An empty value deletes.
function ops.commit(revision, next_revision)
  if (call('HGET', META, 'revision') or '') ~= revision then return 0 end
  for i = 5, #ARGV, 3 do
    local hash, field, value = KEYS[tonumber(ARGV[i])], ARGV[i + 1], ARGV[i + 2]
    if value == '' then call('HDEL', hash, field) else call('HSET', hash, field, value) end
  end
  call('HSET', META, 'revision', next_revision)
  return 1
end

function ops.confirm(revision)
  if call('HGET', META, 'revision') ~= revision then return 0 end
  call('HDEL', META, 'confirmed')
  call('HSET', META, 'confirmed', revision)
  return 1
end

return run()
