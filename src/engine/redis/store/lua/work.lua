-- One partition's unfinished keys. They take the steps that model/unfinished.rs describes.
-- Two of the endings in model/lease.rs.
local RELEASED, LAPSED_ALONE = '1', '3'
-- The bit of an entry's attempts that says that a history follows.
local HISTORY = 2 ^ 31
local NO_LEASE = SET_ASIDE

-- An entry as a table. Its `rest` is the spelling and the payload, which never change.
local function parse(entry)
  local state = {holder = sub(entry, 1, 16), attempts = struct.unpack('>I4', entry, 17) % HISTORY}
  local rest_start = 21
  state.lapses, state.last_lease, state.reason = 0, NO_LEASE, ''
  if has_history(entry) then
    rest_start = 46 + struct.unpack('>I2', entry, 44)
    state.lapses = byte(entry, 27)
    state.last_lease = sub(entry, 28, 43)
    state.reason = sub(entry, 46, rest_start - 1)
  end
  state.rest = sub(entry, rest_start)
  return state
end

-- Gives a key to another holder. `described` is a (key, row, entry) triple from `describe`, and
-- `state` is its parsed entry, with any changes. The triple gets the new entry.
local function pass_to(holder, turn, described, state)
  local key, old_entry = described[1], described[3]
  local last_lease = state.last_lease
  if not has_turns(state.holder) then last_lease = state.holder end
  if not has_turns(holder) then last_lease = NO_LEASE end
  let_go(key, old_entry)
  local entry = holder .. struct.pack('>I4I6B', HISTORY + state.attempts, turn, state.lapses)
    .. last_lease .. struct.pack('>I2', #state.reason) .. state.reason .. state.rest
  described[3] = entry
  hold(key, entry)
end

local function enqueue(described, state)
  pass_to(QUEUE .. state.lapses, now, described, state)
end

local function set_aside(described, state)
  pass_to(SET_ASIDE, now, described, state)
  let_expire(unpack(described))
end

-- (key, expected version) pairs start at `first`. Describes, once each, the unfinished keys that
-- have their version and, if one is given, this holder.
local function matching(first, holder)
  local list, seen = {}, {}
  for i, described in ipairs(describe(arguments(first, 2))) do
    local key, row, entry = described[1], described[2], described[3]
    local expected = ARGV[first + 2 * i - 1]
    local is_unfinished = row ~= '' and entry ~= ''
    local has_holder = not holder or sub(entry, 1, 16) == holder
    if is_unfinished and has_holder and not seen[key]
      and (expected == ANY_VERSION or has_version(row, expected)) then
      seen[key] = true
      push(list, described)
    end
  end
  return list
end

-- ack, fail and requeue return how many keys they changed, and how many of those they set aside.
function ops.ack()
  local list = matching(3)
  for _, described in ipairs(list) do
    local key, row, entry = described[1], described[2], described[3]
    let_go(key, entry)
    let_expire(key, row)
  end
  write_entries()
  return {#list, 0}
end

-- With an empty `delay` there is no retry.
function ops.fail(lease, max_attempts, delay, reason)
  local list = matching(7, lease)
  local given_up = 0
  for _, described in ipairs(list) do
    local state = parse(described[3])
    state.lapses, state.reason = 0, reason
    if delay == '' or state.attempts >= tonumber(max_attempts) then
      set_aside(described, state)
      given_up = given_up + 1
    elseif delay == '0' then
      enqueue(described, state)
    else
      pass_to(DELAYED, now + delay, described, state)
    end
  end
  write_entries()
  return {#list, given_up}
end

function ops.requeue()
  local list = matching(3, SET_ASIDE)
  for _, described in ipairs(list) do
    local state = parse(described[3])
    state.attempts, state.lapses, state.reason = 0, 0, ''
    enqueue(described, state)
  end
  write_entries()
  return {#list, 0}
end

-- Describes the keys of some members of the index, until they pass `bytes`. Also returns how many
-- bytes are left.
local function describe_members(members, bytes)
  local keys = {}
  for i, member in ipairs(members) do
    local key_start = has_turns(sub(member, 1, 16)) and 24 or 18
    keys[i] = sub(member, key_start)
    bytes = bytes - #member - call('HSTRLEN', UNFINISHED, keys[i])
    if bytes <= 0 then break end
  end
  return describe(keys), bytes
end

-- Like describe_members, for a holder's keys from the position `from`, or from its first if that is
-- empty.
local function describe_held(holder, from, offset, count, bytes)
  if has_turns(holder) and from == '' then from = packed(head_of(holder)) end
  return describe_members(members_of(holder, from, offset, count), bytes)
end

function ops.held(holder, from, offset, count, bytes)
  local list = describe_held(holder, from, offset, count, bytes)
  return list
end

-- Queues some of the delayed keys that are due, and returns the counts of the holders that follow.
function ops.survey(count, bytes)
  local first, last = due_range()
  if first then
    local due = call('ZRANGEBYLEX', HELD, first, last, 'LIMIT', 0, count)
    local list = describe_members(due, bytes)
    for _, described in ipairs(list) do enqueue(described, parse(described[3])) end
    write_entries()
  end
  return bulk('HMGET', HOLDERS, arguments(5, 1))
end

-- (ended lease, ending) pairs follow. Takes up to `count` keys from those leases. Returns how many
-- were set aside, and how many each lease has left.
function ops.refill(max_attempts, count, bytes)
  local leases = arguments(6, 2)
  local given_up = 0
  for i, lease in ipairs(leases) do
    local ending = ARGV[5 + 2 * i]
    local list
    list, bytes = describe_held(lease, '', 0, count, tonumber(bytes))
    for _, described in ipairs(list) do
      local state = parse(described[3])
      local is_to_blame = ending == LAPSED_ALONE
        or (ending ~= RELEASED and state.lapses == MAX_LAPSES)
      if ending ~= RELEASED then state.lapses = math.min(state.lapses + 1, MAX_LAPSES) end
      if is_to_blame then
        state.reason = LAPSE_REASON
      else
        state.attempts = math.max(state.attempts - 1, 0)
      end
      if is_to_blame and state.attempts >= tonumber(max_attempts) then
        set_aside(described, state)
        given_up = given_up + 1
      else
        enqueue(described, state)
      end
    end
    count = count - #list
    if count <= 0 or bytes <= 0 then break end
  end
  write_entries()
  return {given_up, bulk('HMGET', HOLDERS, leases)}
end

-- (key, turn) pairs follow. Takes each key that is still in the queue with that turn, and describes
-- all the keys, with an empty row for those that the retry id does not own. A key gets a later turn
-- whenever it comes back, so repeating this takes no more.
function ops.take(lease, retry_id)
  local list = describe(arguments(5, 2))
  local rows = {}
  for i, described in ipairs(list) do
    local turn = ARGV[4 + 2 * i]
    local entry = described[3]
    if sub(entry, 1, 15) == QUEUE and sub(entry, 21, 26) == turn then
      local state = parse(entry)
      state.attempts = math.min(state.attempts + 1, HISTORY - 1)
      pass_to(lease, 0, described, state)
      described[2] = retry_id .. sub(described[2], 9)
      push(rows, described[1], described[2])
    end

    -- The reclaim owns a key whose row has its retry id, if the key is finished or under its lease.
    local row, new_entry = described[2], described[3]
    local has_no_other_holder = new_entry == '' or sub(new_entry, 1, 16) == lease
    if sub(row, 1, 8) ~= retry_id or not has_no_other_holder then list[i] = {'', '', ''} end
  end
  bulk('HSET', ROWS, rows)
  write_entries()
  return list
end

return run_with_fences()
