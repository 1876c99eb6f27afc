"""What a compiler imports: one package for AutoTVM, one for MetaSchedule."""
