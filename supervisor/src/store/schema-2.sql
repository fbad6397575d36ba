-- A space can protect paths. An earlier release would run its tools without that, so it must not open this.
UPDATE spaces SET definition = json_insert(definition, '$.protect', json('[]'));

-- A supervisor of state 1 may still be running. upgrade.rs says what waits for it.
INSERT INTO meta SELECT 'from_state_1', '' FROM pragma_user_version WHERE user_version = 1;

-- If retention has pruned the event of the policy in force, the policy is recorded anew.
DELETE FROM meta WHERE key = 'policy' AND NOT EXISTS (SELECT 1 FROM events WHERE kind = 'policy');
