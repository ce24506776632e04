"""CmdStan, the reference engine, with its toolchain and its cache of compiled programs."""
