"""The intermediate representation: tensors, their domains, the ops, and what they mean."""
