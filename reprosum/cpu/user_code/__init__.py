"""What a user's own compiled code calls. It may be cached, so the calls' forms must not change."""
