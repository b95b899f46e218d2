"""What rows cost and how often draws are accepted, and from these how large each trie grows."""
