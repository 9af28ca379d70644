"""Real programs with crypto inside: each is hardened, compared with the stock one, and watched call by call."""
