"""The Lua that makes a commit atomic. Whole values never pass through it: Lua would copy and hash them.

A shard has a value, a queue of waiting workers and a hash with these fields:

    commits, rows   what has been applied
    window:<w>      the last window of worker w that has been applied
    token:<w>       the fencing token: only the process of worker w that has it may commit
    holder, until   who has the lease, and till when on the server's clock, in milliseconds
    lease_number    raised whenever the lease is given out; only the latest can write
    stamp           a number that the driver raises with each of its own writes, to notice if the server loses one

The first shard also has the workers' clocks, the revision of each one's schedule, and a summary of each recent commit,
sorted by its number.

A worker in the queue waits on a list of the worker before it, so that a script writes only to keys that its caller can
name, as a cluster demands. Each worker has two such lists, for its even and its odd windows: it may be in the queue
again before its successor has looked.

Every script does nothing if the hash is gone, so a straggler cannot bring a removed run's keys back.
"""

GONE, QUEUED, GRANTED, APPLIED, FENCED, REPLACED, BEHIND = range(7)
KEYS = ("meta", "queue", "value", "staged", "clocks", "summaries")  # and then the caller's two lists

_PREAMBLE = f"""
local meta, queue, value, staged, clocks, summaries = unpack(KEYS)
local worker, token, lease, lifetime = unpack(ARGV)
if redis.call('EXISTS', meta) == 0 then return {{{GONE}}} end
local function field(name) return redis.call('HGET', meta, name) end
local function last_of(w) return tonumber(field('window:' .. w) or 0) end
local last = last_of(worker)
local wake = KEYS[7 + last % 2]
"""

_LEASES = """
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local function grant(to)
  redis.call('HSET', meta, 'holder', to, 'until', now + lease)
  return redis.call('HINCRBY', meta, 'lease_number', 1)
end
local function pass_on()
  local following = redis.call('LPOP', queue)
  if following then grant(following) else redis.call('HDEL', meta, 'holder') end
  return following
end
local function release()
  if pass_on() then redis.call('RPUSH', wake, 1); redis.call('EXPIRE', wake, lifetime) end
end
"""

_CLOCKS = """
local function slowest() return tonumber(redis.call('ZRANGE', clocks, 0, 0, 'WITHSCORES')[2] or 0) end
local function standing(status, clock)
  redis.call('ZADD', clocks, clock, worker)
  redis.call('EXPIRE', clocks, lifetime)
  return {status, slowest(), tonumber(field('revision:' .. worker) or 0)}
end
"""

_IS_CURRENT = f"if (field('token:' .. worker) or '0') ~= token then return {{{REPLACED}}} end"

# More ARGV: window. A server that has come back from an old dump is behind.
_IS_NEXT = f"""{_PREAMBLE}{_IS_CURRENT}
local window = tonumber(ARGV[5])
if window <= last then return {{{APPLIED}}} end
if window > last + 1 then return {{{BEHIND}}} end
{_LEASES}"""

# The lease goes round in order of arrival, so nobody starves. In one MULTI, a GET of the value and then UNHIDE follow.
# Only the holder is to fetch the value, so anyone else hides it from that GET.
ACQUIRE = f"""{_IS_NEXT}
local holder = field('holder')
if holder and holder ~= worker and tonumber(field('until')) <= now then holder = pass_on() end
redis.call('DEL', wake)
if not holder or holder == worker then return {{{GRANTED}, grant(worker), field('commits'), field('rows')}} end
local place = redis.call('LPOS', queue, worker) or redis.call('RPUSH', queue, worker) - 1
redis.call('EXPIRE', queue, lifetime)
if redis.call('EXISTS', value) == 1 then redis.call('RENAME', value, staged) end
local before = place == 0 and holder or redis.call('LINDEX', queue, place - 1)
return {{{QUEUED}, tonumber(before), last_of(before) % 2}}
"""

UNHIDE = "if redis.call('EXISTS', KEYS[2]) == 1 then redis.call('RENAME', KEYS[2], KEYS[1]) end"  # value, staged

# More ARGV: lease number, rows, summary, clock.
_HAS_LEASE = f"""{_IS_NEXT}{_CLOCKS}
if field('lease_number') ~= ARGV[6] or field('holder') ~= worker then return {{{FENCED}}} end
"""

_RECORD = f"""
redis.call('HSET', meta, 'window:' .. worker, window)
local number = redis.call('HINCRBY', meta, 'commits', 1) - 1
redis.call('HINCRBY', meta, 'rows', ARGV[7])
if ARGV[8] ~= '' then
  redis.call('ZADD', summaries, number, ARGV[8])
  redis.call('EXPIRE', summaries, lifetime)
end
release()
return ARGV[9] == '' and {{{APPLIED}}} or standing({APPLIED}, ARGV[9])
"""

STORE = f"{_HAS_LEASE}redis.call('RENAME', staged, value){_RECORD}"  # in one MULTI after the SET of the staged value

# More ARGV: the driver's last stamp, and its next.
_STAMP = f"""
local stamp = tonumber(field('stamp'))
if stamp < tonumber(ARGV[5]) then return {{{BEHIND}}} end
if stamp < tonumber(ARGV[6]) then redis.call('HSET', meta, 'stamp', ARGV[6]) end
"""

FENCE = f"""{_PREAMBLE}{_STAMP}{_LEASES}
if redis.call('EXISTS', value) == 0 then return {{{GONE}}} end
if tonumber(field('token:' .. worker) or 0) > tonumber(token) then return {{{REPLACED}}} end
redis.call('HSET', meta, 'token:' .. worker, token)
redis.call('LREM', queue, 0, worker)
redis.call('ZREM', clocks, worker)
if field('holder') == worker then release() end
return {{{GRANTED}, last}}
"""

# More ARGV: the worker's clock, or "" to join.
TICK = f"""{_PREAMBLE}{_IS_CURRENT}{_CLOCKS}
return standing({GRANTED}, ARGV[5] ~= '' and ARGV[5] or slowest())
"""

# More ARGV: the stamps, and the revision.
REVISE = f"""{_PREAMBLE}{_STAMP}
if tonumber(field('revision:' .. worker) or 0) < tonumber(ARGV[7]) then
  redis.call('HSET', meta, 'revision:' .. worker, ARGV[7])
end
return {{{GRANTED}, last}}
"""
