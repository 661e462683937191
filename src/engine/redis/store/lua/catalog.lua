-- The store's own settings, its sets, the deleted sets that are still to be cleared, and the mark
-- of a store that has lost its data.
local META, SETS, TRASH, LOST = unpack(KEYS, 2)

local function meta(field)
  return call('HGET', META, field)
end

-- A lost list of sets reads as an empty one, and each set would then be made again. So META records
-- the list's length.
local function is_whole()
  return call('HLEN', SETS) >= tonumber(meta('sets') or 0)
end

-- The sets and the trash are left out if the caller knows this revision.
function ops.read(known_revision)
  local sets, trash = {}, {}
  if meta('revision') ~= known_revision then
    sets = call('HGETALL', SETS)
    trash = call('HGETALL', TRASH)
  end
  local lost_id = call('HGET', LOST, 'id') or ''
  return {clock(), is_whole() and 1 or 0, lost_id, call('HGETALL', META), sets, trash}
end

-- Applies (hash, field, value) triples unless another change came first. An empty value deletes.
function ops.commit(revision, next_revision)
  if (meta('revision') or '') ~= revision or not is_whole() then return 0 end
  call('DEL', BEAT) -- Lets the writes through on a full store.
  for i = 5, #ARGV, 3 do
    local hash, field, value = KEYS[tonumber(ARGV[i])], ARGV[i + 1], ARGV[i + 2]
    if value == '' then
      call('HDEL', hash, field)
    else
      call('HSET', hash, field, value)
    end
  end
  call('HSET', META, 'revision', next_revision, 'sets', call('HLEN', SETS))
  return 1
end

-- Records that the replicas have this revision, unless it has been replaced.
function ops.confirm(revision)
  if meta('revision') ~= revision then return 0 end
  call('HDEL', META, 'confirmed')
  call('HSET', META, 'confirmed', revision)
  return 1
end

-- Marks the store as having lost the data with this id, if it has no catalog or one that was begun
-- within `span`. Returns 0 if it has any other catalog, which an operator must have put there.
function ops.mark(id, span)
  if meta('revision') and clock() > tonumber(meta('begun') or 0) + span then return 0 end
  call('DEL', BEAT)
  call('HSETNX', LOST, 'id', id)
  return 1
end

-- Returns whether the number of replicas was held, and holds it for `span` from now if that is given.
function ops.hold(span)
  local was_held = clock() < tonumber(meta('held-until') or 0)
  if span and meta('revision') then
    call('DEL', BEAT)
    call('HSET', META, 'held-until', digits(clock() + span))
  end
  return was_held and 1 or 0
end

return run()
