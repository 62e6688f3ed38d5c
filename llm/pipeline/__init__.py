"""An export, stage by stage, and the cache that holds the work of each stage."""
