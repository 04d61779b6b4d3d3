"""Run folders, their shards, and writes that survive a kill."""
