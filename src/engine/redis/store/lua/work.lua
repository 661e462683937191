-- One partition's unfinished keys. They take the steps that model/unfinished.rs describes.
local RELEASED, LAPSED_ALONE, HISTORY = '1', '3', 2 ^ 31

local function parse(entry)
  local state = {holder = sub(entry, 1, 16), attempts = struct.unpack('>I4', entry, 17) % HISTORY}
  local rest = 21
  state.lapses, state.last_lease, state.reason = 0, SET_ASIDE, ''
  if has_history(entry) then
    rest = 46 + struct.unpack('>I2', entry, 44)
    state.lapses, state.last_lease = byte(entry, 27), sub(entry, 28, 43)
    state.reason = sub(entry, 46, rest - 1)
  end
  state.rest = sub(entry, rest)
  return state
end

-- Gives a described key, whose entry was parsed into `state`, to another holder.
local function pass_to(holder, turn, found, state)
  local last_lease = state.last_lease
  if not has_turns(state.holder) then last_lease = state.holder end
  if not has_turns(holder) then last_lease = SET_ASIDE end
  let_go(found[1], found[3])
  found[3] = holder .. struct.pack('>I4I6B', HISTORY + state.attempts, turn, state.lapses)
    .. last_lease .. struct.pack('>I2', #state.reason) .. state.reason .. state.rest
  hold(found[1], found[3])
end

local function enqueue(found, state)
  pass_to(QUEUE .. state.lapses, now, found, state)
end

local function set_aside(found, state)
  pass_to(SET_ASIDE, now, found, state)
  let_expire(unpack(found))
end

-- (key, expected version) pairs start at `first`. Describes, once each, the unfinished keys that
-- have their version and, if one is given, this holder.
local function matching(first, holder)
  local list, seen = {}, {}
  for i, found in ipairs(describe(arguments(first, 2))) do
    local key, row, entry, expected = found[1], found[2], found[3], ARGV[first + 2 * i - 1]
    if row ~= '' and entry ~= '' and not seen[key] and (not holder or sub(entry, 1, 16) == holder)
      and (expected == ANY_VERSION or has_version(row, expected)) then
      seen[key] = true
      push(list, found)
    end
  end
  return list
end

-- The next three return how many keys they changed, and how many of those they set aside.
function ops.ack()
  local list = matching(3)
  for _, found in ipairs(list) do
    let_go(found[1], found[3])
    let_expire(found[1], found[2])
  end
  write_entries()
  return {#list, 0}
end

-- With an empty `delay` there is no retry.
function ops.fail(lease, max_attempts, delay, reason)
  local list, given_up = matching(7, lease), 0
  for _, found in ipairs(list) do
    local state = parse(found[3])
    state.lapses, state.reason = 0, reason
    if delay == '' or state.attempts >= tonumber(max_attempts) then
      set_aside(found, state)
      given_up = given_up + 1
    elseif delay == '0' then
      enqueue(found, state)
    else
      pass_to(DELAYED, now + delay, found, state)
    end
  end
  write_entries()
  return {#list, given_up}
end

function ops.requeue()
  local list = matching(3, SET_ASIDE)
  for _, found in ipairs(list) do
    local state = parse(found[3])
    state.attempts, state.lapses, state.reason = 0, 0, ''
    enqueue(found, state)
  end
  write_entries()
  return {#list, 0}
end

-- Describes the keys of some members of the index, until they pass `bytes`. Also returns how many
-- bytes are left.
local function describe_members(members, bytes)
  local keys = {}
  for i, member in ipairs(members) do
    keys[i] = sub(member, has_turns(sub(member, 1, 16)) and 24 or 18)
    bytes = bytes - #member - call('HSTRLEN', UNFINISHED, keys[i])
    if bytes <= 0 then break end
  end
  return describe(keys), bytes
end

local function held(holder, from, offset, count, bytes)
  if has_turns(holder) and from == '' then from = packed(head_of(holder)) end
  return describe_members(members_of(holder, from, offset, count), bytes)
end

function ops.held(holder, from, offset, count, bytes)
  return (held(holder, from, offset, count, bytes))
end

-- Queues some of the delayed keys that are due, and returns the counts of the holders that follow.
function ops.survey(count, bytes)
  local first, last = due_range()
  if first then
    local due = call('ZRANGEBYLEX', HELD, first, last, 'LIMIT', 0, count)
    for _, found in ipairs((describe_members(due, bytes))) do enqueue(found, parse(found[3])) end
    write_entries()
  end
  return bulk('HMGET', HOLDERS, arguments(5, 1))
end

-- (ended lease, ending) pairs follow. Takes up to `count` keys from those leases. Returns how many
-- were set aside, and how many each lease has left.
function ops.refill(max_attempts, count, bytes)
  local leases, given_up = arguments(6, 2), 0
  for i, lease in ipairs(leases) do
    local ending, list = ARGV[5 + 2 * i], nil
    list, bytes = held(lease, '', 0, count, bytes + 0)
    for _, found in ipairs(list) do
      local state = parse(found[3])
      local is_to_blame = ending == LAPSED_ALONE
        or (ending ~= RELEASED and state.lapses == MAX_LAPSES)
      if ending ~= RELEASED then state.lapses = math.min(state.lapses + 1, MAX_LAPSES) end
      if is_to_blame then
        state.reason = LAPSE_REASON
      else
        state.attempts = math.max(state.attempts - 1, 0)
      end
      if is_to_blame and state.attempts >= tonumber(max_attempts) then
        set_aside(found, state)
        given_up = given_up + 1
      else
        enqueue(found, state)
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
  local list, rows = describe(arguments(5, 2)), {}
  for i, found in ipairs(list) do
    if sub(found[3], 1, 15) == QUEUE and sub(found[3], 21, 26) == ARGV[4 + 2 * i] then
      local state = parse(found[3])
      state.attempts = math.min(state.attempts + 1, HISTORY - 1)
      pass_to(lease, 0, found, state)
      found[2] = retry_id .. sub(found[2], 9)
      push(rows, found[1], found[2])
    end
    local is_its_own = found[3] == '' or sub(found[3], 1, 16) == lease
    if sub(found[2], 1, 8) ~= retry_id or not is_its_own then list[i] = {'', '', ''} end
  end
  bulk('HSET', ROWS, rows)
  write_entries()
  return list
end

return reply()
