"""A proof that each shape of added code keeps the contract. docs/proof.md says what is proved and what is trusted."""
