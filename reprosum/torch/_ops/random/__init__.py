"""Rules for random ops."""
