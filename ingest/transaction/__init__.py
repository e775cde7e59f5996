"""An uncommitted lake version, and the operations that load and change its rows."""
