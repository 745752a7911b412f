# Undoes the other presets. Params that no preset sets, such as key_file, keep their values.
