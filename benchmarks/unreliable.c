/* A decay curve that takes its time, and crashes, hangs or prints garbage for some parameters.

   usage: unreliable SECONDS FAILING_PERCENT HEIGHT RATE FLOOR TILT X... */
#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void note(const char *event, char **theta) {
    FILE *log = fopen(getenv("UNRELIABLE_LOG"), "a");
    fprintf(log, "%s %s %s %s %s\n", event, theta[0], theta[1], theta[2], theta[3]);
    fclose(log);
}

/* The ways of failing take turns, so that a few failures include all three. */
static long take_turn(void) {
    int turns = open(getenv("UNRELIABLE_TURNS"), O_WRONLY | O_APPEND | O_CREAT, 0600);
    return write(turns, ".", 1) == 1 ? lseek(turns, 0, SEEK_CUR) : 0;
}

int main(int argc, char **argv) {
    char **theta = argv + 3;
    unsigned hash = 2166136261u;
    for (char *c = theta[1]; *c; c++) hash = (hash ^ *c) * 16777619u;
    note("began", theta);
    usleep(1e6 * atof(argv[1]));
    if ((int)(hash / 3 % 100) < atoi(argv[2])) {
        note("spoiled", theta);
        fputs("failing on purpose\n", stderr);
        long turn = take_turn();
        if (turn % 3 == 0) raise(SIGSEGV);
        if (turn % 3 == 1) {
            fork();
            sleep(600);
        }
        puts("\xff\xfe *** 12 #@!");
        return 0;
    }
    for (int i = 7; i < argc; i++) {
        double x = atof(argv[i]);
        printf("%.17g\n", atof(theta[0]) * exp(-atof(theta[1]) * x) + atof(theta[2]) + sin(atof(theta[3]) * x));
    }
    fflush(stdout);
    note("finished", theta);
    return 0;
}
