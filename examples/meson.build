executable('spiral', 'spiral.c', dependencies: [client, libm])
