"""`tune`: measuring candidate plans on the real hardware."""
