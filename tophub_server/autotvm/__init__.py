"""AutoTVM's templates on today's TVM, their safe defaults, and the porting of their records."""
