"""`FusionDefinition`, with all of nvFuser's spellings and quirks."""
