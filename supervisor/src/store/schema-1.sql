CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
INSERT INTO meta VALUES ('trail', lower(hex(randomblob(4))));

CREATE TABLE spaces (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    owner INTEGER NOT NULL,
    name TEXT NOT NULL,
    -- JSON: the worktree, the terms and the owner's identity.
    definition TEXT NOT NULL,
    UNIQUE (owner, name)
);

-- The files that a space's runs made while deletion was denied.
CREATE TABLE made (
    space INTEGER NOT NULL,
    device INTEGER NOT NULL,
    inode INTEGER NOT NULL,
    born INTEGER NOT NULL,
    PRIMARY KEY (space, device, inode, born)
) WITHOUT ROWID;

CREATE TABLE approvals (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    space INTEGER NOT NULL,
    agent TEXT NOT NULL,
    kind TEXT NOT NULL,
    status TEXT NOT NULL,
    opened INTEGER NOT NULL,
    deadline INTEGER,
    -- JSON: what is asked for, and what its approval yields.
    request TEXT NOT NULL,
    result TEXT NOT NULL,
    decided_by INTEGER
);
CREATE INDEX approvals_by_space ON approvals (space, status);

-- The findings of each space's review. They go when the space changes mode.
CREATE TABLE findings (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    space INTEGER NOT NULL,
    author TEXT NOT NULL,
    finding TEXT NOT NULL,
    confirmed_by TEXT
);
CREATE INDEX findings_by_space ON findings (space);

-- Turns in progress that have delivered, or have had their one nudge.
CREATE TABLE settled_turns (
    space INTEGER NOT NULL,
    agent TEXT NOT NULL,
    PRIMARY KEY (space, agent)
) WITHOUT ROWID;

CREATE TABLE postures (digest TEXT PRIMARY KEY, json TEXT NOT NULL);

-- No index: a run's record costs one appended row. Searches go through slices.
CREATE TABLE events (
    seq INTEGER PRIMARY KEY,
    time INTEGER NOT NULL,
    kind TEXT NOT NULL,
    run INTEGER,
    uid INTEGER NOT NULL,
    space TEXT,
    mode TEXT,
    rule TEXT,
    posture TEXT,
    detail TEXT NOT NULL,
    hash BLOB NOT NULL
);

-- For each full block of events, where each combination of the searchable columns lies.
CREATE TABLE slices (
    block INTEGER NOT NULL,
    first INTEGER NOT NULL,
    last INTEGER NOT NULL,
    earliest INTEGER NOT NULL,
    latest INTEGER NOT NULL,
    first_run INTEGER,
    last_run INTEGER,
    kind TEXT NOT NULL,
    uid INTEGER NOT NULL,
    space TEXT,
    mode TEXT,
    rule TEXT,
    PRIMARY KEY (block, first)
) WITHOUT ROWID;

-- A signed head. A base is the last pruned event, where the chain now begins.
CREATE TABLE checkpoints (
    seq INTEGER NOT NULL,
    is_base INTEGER NOT NULL,
    hash BLOB NOT NULL,
    signature BLOB NOT NULL,
    PRIMARY KEY (seq, is_base)
) WITHOUT ROWID;
