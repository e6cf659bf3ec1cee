-- What a buoy's database on shore has beside the tables of schema.sql.

-- A new, restored or cloned database uses a run's number again, so here runs have numbers of their own.
CREATE TABLE source_runs (
    uuid TEXT NOT NULL,
    seq INTEGER NOT NULL,
    run INTEGER NOT NULL UNIQUE REFERENCES runs,
    mark TEXT UNIQUE,              -- NULL while only messages of version 1 have told of it
    parent INTEGER REFERENCES runs -- the run before it on the buoy
);
CREATE INDEX source_runs_by_number ON source_runs (uuid, seq);
CREATE INDEX waveforms_by_time ON waveforms (run, time_s);

-- The end of each message that was taken. Every row that led up to it on the buoy was taken too.
CREATE TABLE positions (
    uuid TEXT NOT NULL,
    stream TEXT NOT NULL,
    through INTEGER NOT NULL,
    mark TEXT NOT NULL,
    whole INTEGER NOT NULL,        -- 0 if one of those rows had to be set aside
    PRIMARY KEY (uuid, stream, through, mark)
) WITHOUT ROWID;

-- The same for messages of version 1, which have no marks.
CREATE TABLE cursors (
    uuid TEXT NOT NULL,
    stream TEXT NOT NULL,
    through INTEGER NOT NULL,      -- the highest row ever taken
    vouched INTEGER NOT NULL DEFAULT 0,  -- how far the present sender's rows are known to be here
    PRIMARY KEY (uuid, stream)
) WITHOUT ROWID;

-- Rows that were set aside, so that nothing waits for them. Another version of polarpulse asks for them again.
CREATE TABLE refusals (
    name TEXT PRIMARY KEY,         -- its stream, and for a run or a model which one
    software TEXT NOT NULL,
    setup TEXT                     -- JSON: a run's instrument and settings, which the next may leave out
);

-- The highest count of signed updates that the buoy has reported, to tell it after a restore.
CREATE TABLE update_counts (epoch TEXT PRIMARY KEY, counter INTEGER NOT NULL);

CREATE TABLE contact (
    id INTEGER PRIMARY KEY CHECK (id = 1), heard_us INTEGER NOT NULL, online INTEGER NOT NULL, heartbeat TEXT
);
