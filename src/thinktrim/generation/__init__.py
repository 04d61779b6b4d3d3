"""From one solution to a whole job, in this process or in workers."""
