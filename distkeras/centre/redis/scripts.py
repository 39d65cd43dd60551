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

The value of a shard of rows is a Redis hash (see `rows.py`), which an empty field keeps from vanishing. The driver
copies out the rows that have changed, as they were at one moment, while commits go on. For that the shard has:

    version         a field: the stamp of the last freeze. A commit marks its rows with it
    changes         a list of the ids that this version has written, each once; the field `entries` is its length
    frozen          a field: the version before, while the driver copies it
    whole           a field: whether it copies all the rows, and not just that version's
    frozen_changes  that version's list
    kept            a hash of the rows to copy that have been written again since, and of the fields as they were

A worker commits to the rows that it read before its window, and reads again only those that others have written since:

    mark            a field: 8 random bytes from the last commit, which tell apart even servers that have diverged
    recent          a list with, for each of the last commits, the mark before it and then the digests of its ids

A worker in the queue waits on a list of the worker before it, so that a script writes only to keys that its caller can
name, as a cluster demands. Each worker has two such lists, for its even and its odd windows: it may be in the queue
again before its successor has looked.

Every script does nothing if the hash is gone, so a straggler cannot bring a removed run's keys back.
"""

GONE, QUEUED, GRANTED, APPLIED, FENCED, REPLACED, BEHIND, AGAIN = range(8)
# A script is given these keys, and then the caller's two lists.
KEYS = ("meta", "queue", "value", "staged", "clocks", "summaries", "changes", "frozen_changes", "kept", "recent")

_PREAMBLE = f"""
local {", ".join(KEYS)} = unpack(KEYS)
local worker, token, lease, lifetime = unpack(ARGV)
if redis.call('EXISTS', meta) == 0 then return {{{GONE}}} end
local function field(name) return redis.call('HGET', meta, name) end
local function last_of(w) return tonumber(field('window:' .. w) or 0) end
local last = last_of(worker)
local wake = KEYS[{len(KEYS) + 1} + last % 2]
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

# KEYS: meta and recent. ARGV: a mark. Returns the entries of the commits since, or nil if they are not all known.
SINCE = """
local entries = {}
if redis.call('HGET', KEYS[1], 'mark') == ARGV[1] then return entries end
repeat
  local entry = redis.call('LINDEX', KEYS[2], #entries)
  if not entry or entry == '' then return false end
  entries[#entries + 1] = entry
until string.sub(entry, 1, 8) == ARGV[1]
return entries
"""

# In one MULTI: HIDE, STORE_ROWS, the HSETs of the rows, and UNDO. Unless STORE_ROWS has put the hash back in its place,
# the HSETs go to a new one, which UNDO throws away. The keys of HIDE and UNDO are the value, staged, meta and kept.
HIDE = """
local value, staged = unpack(KEYS)
if redis.call('EXISTS', value) == 1 then redis.call('RENAME', value, staged) else redis.call('SET', staged, '') end
"""

# More ARGV: the version, the new mark, the entry for `recent` and that list's length, and the entries for `changes`.
STORE_ROWS = f"""{_HAS_LEASE}
if field('version') ~= ARGV[10] then return {{{AGAIN}}} end
if redis.call('TYPE', staged).ok ~= 'hash' then return {{{GONE}}} end
redis.call('RENAME', staged, value)
redis.call('HSET', meta, 'mark', ARGV[11])
redis.call('LPUSH', recent, ARGV[12])
redis.call('LTRIM', recent, 0, ARGV[13] - 1)
redis.call('EXPIRE', recent, lifetime)
for i = 14, #ARGV do redis.call('RPUSH', changes, ARGV[i]) end
redis.call('EXPIRE', changes, lifetime)
redis.call('HINCRBY', meta, 'entries', #ARGV - 13)
{_RECORD}"""

# ARGV: the lifetime.
UNDO = """
local value, staged, meta, kept = unpack(KEYS)
local kind = redis.call('TYPE', staged).ok
if kind == 'hash' then redis.call('RENAME', staged, value)
elseif kind ~= 'none' then redis.call('DEL', value, staged) end
if redis.call('HEXISTS', meta, 'frozen') == 1 then redis.call('EXPIRE', kept, ARGV[1]) else redis.call('DEL', kept) end
"""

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

STAMP = f"{_PREAMBLE}{_STAMP}return {{{GRANTED}}}"

# More ARGV: the stamps, and `whole`. Returns the fields as they were when the frozen version ended.
FREEZE = f"""{_PREAMBLE}{_STAMP}
if not field('frozen') then
  redis.call('UNLINK', frozen_changes, kept)
  redis.call('HSET', meta, 'whole', ARGV[7])
  redis.call('HSET', kept, '', cmsgpack.pack(redis.call('HGETALL', meta)))
  redis.call('EXPIRE', kept, lifetime)
  if redis.call('EXISTS', changes) == 1 then redis.call('RENAME', changes, frozen_changes) end
  redis.call('HSET', meta, 'frozen', field('version'), 'version', ARGV[6], 'entries', 0)
end
local fields = redis.call('HGET', kept, '')
return fields and {{{GRANTED}, cmsgpack.unpack(fields)}} or {{{GONE}}}
"""

THAW = f"""{_PREAMBLE}{_STAMP}
redis.call('HDEL', meta, 'frozen')
redis.call('UNLINK', frozen_changes, kept)
return {{{GRANTED}}}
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
