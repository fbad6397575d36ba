-- A space can protect paths. An earlier release would run its tools without that, so it must not open this.
UPDATE spaces SET definition = json_insert(definition, '$.protect', json('[]'));
