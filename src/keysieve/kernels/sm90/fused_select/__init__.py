"""Token selection whose scorer filters by a threshold, so that its scratch does not grow with the capacity."""
