"""Trees in Redis, as Lua scripts: each operation is atomic, and takes one round trip however long the path is.

A tree is one hash, so the server evicts all of it or none. Its fields are:

    value:NAME, parent:NAME   a node
    expiry:NAME               when the node expires; the field is removed when the node is deleted or has expired
    references:NAME           one for the `expiry` field, and one for each child; at zero the node is freed
    queue:N                   the name of the Nth node added, for each N above `dequeued` and up to `enqueued`
    enqueued, dequeued        the two ends of that queue, which is in the order that the nodes expire
    newest                    the name of the last node that was added

Walking a long path is slow, and nearly every read is of the newest node. So a second key caches the newest node's
path. That cache grows by appending, and may be lost at any time.
"""

_COMMON = """
local tree, cache = KEYS[1], KEYS[2]

local function field(kind, name)
    return redis.call('HGET', tree, kind .. ':' .. name)
end

local function values_up_from(name)
    local values = {}
    while name ~= '' do
        local node = redis.call('HMGET', tree, 'value:' .. name, 'parent:' .. name)
        values[#values + 1], name = node[1], node[2]
    end
    return values
end

local function delete(name)
    local newest = redis.call('HGET', tree, 'newest')
    if newest == name or not newest then redis.call('DEL', cache) end
    if redis.call('HDEL', tree, 'expiry:' .. name) == 0 then return end
    while redis.call('HINCRBY', tree, 'references:' .. name, -1) == 0 do
        local parent = field('parent', name)
        if parent == '' then return redis.call('DEL', tree) end
        redis.call('HDEL', tree, 'value:' .. name, 'parent:' .. name, 'references:' .. name)
        name = parent
    end
end

-- Not every server can expire a field, so each write deletes the nodes that are due.
local function delete_expired(now)
    while true do
        local place = (redis.call('HGET', tree, 'dequeued') or 0) + 1
        local name = field('queue', place)
        if not name or tonumber(field('expiry', name) or 0) > now then return end
        redis.call('HDEL', tree, 'queue:' .. place)
        redis.call('HSET', tree, 'dequeued', place)
        delete(name)
    end
end
"""

ADD = (
    _COMMON
    + """
local name, parent, value, ttl = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
if field('parent', name) then return 1 end  -- The command was sent again after a lost connection.
if parent ~= '' and not field('expiry', parent) then return 0 end

local now, newest = tonumber(redis.call('TIME')[1]), redis.call('HGET', tree, 'newest')
redis.call('HSET', tree, 'value:' .. name, value, 'parent:' .. name, parent, 'newest', name)
redis.call('HSET', tree, 'expiry:' .. name, now + ttl, 'references:' .. name, 1)
redis.call('HSET', tree, 'queue:' .. redis.call('HINCRBY', tree, 'enqueued', 1), name)
if redis.call('TTL', tree) <= ttl then redis.call('EXPIRE', tree, ARGV[4]) end
if parent == '' then return 1 end

redis.call('HINCRBY', tree, 'references:' .. parent, 1)
if parent == newest and redis.call('EXISTS', cache) == 1 then
    redis.call('APPEND', cache, value)
else
    redis.call('DEL', cache)
    local values = values_up_from(name)
    for at = #values, 1, -1 do redis.call('APPEND', cache, values[at]) end
end
redis.call('EXPIRE', cache, ARGV[4])
delete_expired(now)
return 1
"""
)
"""Takes a name, its parent, a value and a time to live. Gives 0 if the parent is gone."""

WALK = _COMMON + "return field('expiry', ARGV[1]) and values_up_from(ARGV[1])"
"""Takes a name. Gives the values from that node to the root, or nil."""

DELETE = _COMMON + "delete(ARGV[1])"
"""Takes a name."""


def keys(tree: str) -> tuple[str, str]:
    """The keys of the hash and of the cache. A cluster puts both in one slot, by the text in their braces."""
    prefix, colon, last = tree.rpartition(":")
    key = f"{prefix}{colon}{{{last}}}"
    return key, f"{key}:cache"
