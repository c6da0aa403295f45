/* y = slope * x, for tests of external simulators.

   line SLOPE X...          prints a table
   line deck FILE           reads "SLOPE COUNT X..." and writes line.out
   line dakota IN OUT       an analysis driver with the variables slope and x, in that order

   A negative slope picks a way to fail. Each start is added to the file named by LINE_LOG, if any. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void note(const char *what, double value) {
    const char *path = getenv("LINE_LOG");
    FILE *log = path ? fopen(path, "a") : NULL;
    if (log) {
        fprintf(log, "%s %.17g\n", what, value);
        fclose(log);
    }
}

static int table(double slope, int count, char **inputs) {
    note("start", slope);
    if (slope == -3) {
        puts("\x1b[31m\xff\xfe licence 12 of 40 %%%");
        return 0;
    }
    if (slope == -2 || slope == -4) { /* leave a child and a daemon behind, both deaf to SIGTERM */
        signal(SIGTERM, SIG_IGN);
        for (int detach = 0; detach < 2; detach++)
            if (fork() == 0) {
                if (detach) setsid();
                note("pid", getpid());
                sleep(60);
                _exit(0);
            }
        signal(SIGTERM, SIG_DFL);
        note("pid", getpid());
        fputs("waiting for a licence\n", stderr);
        usleep(slope == -2 ? 60000000 : 100000);
    }
    puts("line version 1\nx,y");
    for (int i = 0; i < count; i++) {
        if (slope == -1 && i == 2) {
            printf("%s,-12", inputs[i]);
            fflush(stdout);
            fputs("mesh is tangled\n", stderr);
            raise(SIGKILL);
        }
        printf("%g,%.17g\n", atof(inputs[i]), slope * atof(inputs[i]));
    }
    puts("Done in 0 s");
    return slope == -5 ? 3 : 0;
}

int main(int argc, char **argv) {
    double slope, x;
    int count;
    if (!strcmp(argv[1], "deck")) {
        FILE *in = fopen(argv[2], "r"), *out = fopen("line.out", "w");
        if (fscanf(in, "%lf %d", &slope, &count) != 2) return 1;
        while (count-- && fscanf(in, "%lf", &x) == 1) fprintf(out, "%.17g\n", slope * x);
        return 0;
    }
    if (!strcmp(argv[1], "dakota")) {
        FILE *in = fopen(argv[2], "r"), *out = fopen(argv[3], "w");
        if (fscanf(in, "%d variables %lf %*s %lf %*s %d functions", &count, &slope, &x, &count) != 4) return 1;
        if (slope < 0) fputs("FAIL\n", out);
        else fprintf(out, "%24.16e f\n", slope * x);
        return 0;
    }
    return table(atof(argv[1]), argc - 2, argv + 2);
}
