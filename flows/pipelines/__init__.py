"""What each command does, as a plain function of a `Run`, and the sequences of steps that several share."""
