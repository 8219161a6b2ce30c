"""Matrix multiply-accumulate of one tile: on registers, subgroup matrices or warpgroups."""
