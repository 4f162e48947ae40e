"""What the engine and the back ends say to each other, and the policy that both share."""
