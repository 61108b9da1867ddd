"""The analysis of operands and epilogues that the generated and the CUTLASS matmuls share."""
