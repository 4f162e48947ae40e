"""What every job uses: layouts, and turning a sum into a result."""
