checkpoint_sources = files('stub.c')
