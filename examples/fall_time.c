/* The time that a ball takes to fall from each height, without air.

   usage: fall_time GRAVITY HEIGHT... */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    if (argc < 3 || atof(argv[1]) <= 0) {
        fputs("usage: fall_time GRAVITY HEIGHT...\n", stderr);
        return 2;
    }
    puts("height,time");
    for (int i = 2; i < argc; i++)
        printf("%s,%.12g\n", argv[i], sqrt(2 * atof(argv[i]) / atof(argv[1])));
    return 0;
}
