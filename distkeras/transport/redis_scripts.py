"""The Lua that makes a commit atomic. Values never pass through it: Lua would copy and hash them.

A shard has a value, a queue of waiting workers and a hash with these fields:

    commits, rows   what has been applied
    window:<w>      the last window of worker w that has been applied
    token:<w>       the fencing token: only the process of worker w that has it may commit
    holder, until   who has the lease, and till when on the server's clock, in milliseconds
    lease_number    raised whenever the lease is given out; only the latest can write

The first shard also has the workers' clocks, and a summary of each recent commit, sorted by its number.

Every script does nothing if the hash is gone, so a straggler cannot bring a removed run's keys back.
"""

GONE, QUEUED, GRANTED, APPLIED, FENCED, REPLACED, BEHIND = range(7)

# KEYS: hash, queue. ARGV: worker, token, lease in ms, key lifetime in s, prefix of the wake-up lists.
_PREAMBLE = f"""
local meta, queue = KEYS[1], KEYS[2]
local worker, token, lease, lifetime, wake = unpack(ARGV, 1, 5)
if redis.call('EXISTS', meta) == 0 then return {{{GONE}}} end
local last = tonumber(redis.call('HGET', meta, 'window:' .. worker) or 0)
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function grant(to)
  redis.call('HSET', meta, 'holder', to, 'until', now + lease)
  return redis.call('HINCRBY', meta, 'lease_number', 1)
end

local function pass_on()
  local following = redis.call('LPOP', queue)
  if following then
    grant(following)
    redis.call('RPUSH', wake .. following, 1)
    redis.call('EXPIRE', wake .. following, lifetime)
  else
    redis.call('HDEL', meta, 'holder')
  end
  return following
end
"""

_IS_CURRENT = f"if (redis.call('HGET', meta, 'token:' .. worker) or '0') ~= token then return {{{REPLACED}}} end"

# More ARGV: window. A server that has come back from an old dump is behind.
_IS_NEXT = f"""{_PREAMBLE}{_IS_CURRENT}
local window = tonumber(ARGV[6])
if window <= last then return {{{APPLIED}}} end
if window > last + 1 then return {{{BEHIND}}} end
"""

# The lease goes round in order of arrival, so nobody starves, and only its holder fetches the value.
ACQUIRE = f"""{_IS_NEXT}
local holder, expiry = unpack(redis.call('HMGET', meta, 'holder', 'until'))
if holder and holder ~= worker and tonumber(expiry) <= now then holder = pass_on() end
redis.call('DEL', wake .. worker)
if holder and holder ~= worker then
  if not redis.call('LPOS', queue, worker) then redis.call('RPUSH', queue, worker) end
  redis.call('EXPIRE', queue, lifetime)
  return {{{QUEUED}}}
end
return {{{GRANTED}, grant(worker), unpack(redis.call('HMGET', meta, 'commits', 'rows'))}}
"""

# Runs in one MULTI after the SET of the staged value. More KEYS: staged, value, summaries.
# More ARGV: lease number, rows, summary.
STORE = f"""{_IS_NEXT}
if redis.call('HGET', meta, 'lease_number') ~= ARGV[7] then return {{{FENCED}}} end
redis.call('RENAME', KEYS[3], KEYS[4])
redis.call('HSET', meta, 'window:' .. worker, window)
local number = redis.call('HINCRBY', meta, 'commits', 1) - 1
redis.call('HINCRBY', meta, 'rows', ARGV[8])
if ARGV[9] ~= '' then
  redis.call('ZADD', KEYS[5], number, ARGV[9])
  redis.call('EXPIRE', KEYS[5], lifetime)
end
pass_on()
return {{{APPLIED}}}
"""

# More KEYS: value, clocks.
FENCE = f"""{_PREAMBLE}
if redis.call('EXISTS', KEYS[3]) == 0 then return {{{GONE}}} end
if tonumber(redis.call('HGET', meta, 'token:' .. worker) or 0) > tonumber(token) then return {{{REPLACED}}} end
redis.call('HSET', meta, 'token:' .. worker, token)
redis.call('LREM', queue, 0, worker)
redis.call('ZREM', KEYS[4], worker)
if redis.call('HGET', meta, 'holder') == worker then pass_on() end
return {{{GRANTED}, last}}
"""

# More KEYS: clocks. More ARGV: the worker's clock, or "" to join.
TICK = f"""{_PREAMBLE}{_IS_CURRENT}
local function slowest() return redis.call('ZRANGE', KEYS[3], 0, 0, 'WITHSCORES')[2] or 0 end
redis.call('ZADD', KEYS[3], ARGV[6] ~= '' and ARGV[6] or slowest(), worker)
redis.call('EXPIRE', KEYS[3], lifetime)
return {{{GRANTED}, tonumber(slowest())}}
"""
